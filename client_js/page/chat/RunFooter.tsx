import { memo } from "preact/compat";
import { useState } from "preact/hooks";

import type { Run } from "../../src/index.ts";
import { isSummingUp, replyText, statusOf } from "../session/runs.ts";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { CopyButton } from "../widgets/CopyButton.tsx";
import { IconButton } from "../widgets/Icon.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { Branches } from "./Branches.tsx";
import { focusComposer } from "./Composer.tsx";
import { StopForm } from "./Investigation.tsx";

interface RunFooterProps {
  run: Run;
  queued: boolean;
  busy: boolean;
}

/** The end of a reply's wire: how the run stands, and what can be done with it. */
export const RunFooter = memo(function RunFooter({ run, queued, busy }: RunFooterProps) {
  const session = useCurrentSession();
  const action = useAction();
  const ended = run.status !== "active" && run.status !== "suspended";
  const [isAsking, setAsking] = useState(false);
  const canSumUp = !ended && !queued && !run.cancelRequested && !isSummingUp(run);

  function regenerate() {
    focusComposer();
    action.run(() => session.regenerate(run.id));
  }

  return (
    <div class="run-footer">
      <div class="actions">
        <span class={`status ${queued ? "suspended" : run.status}`}>{statusOf(run, queued)}</span>
        <Branches of={run.id} branch={run.branch} noun="reply" />
        {canSumUp && !isAsking && (
          <button type="button" class="sum-up" onClick={() => setAsking(true)}>
            Stop with findings
          </button>
        )}
        {ended && (
          <span>
            <CopyButton label="Copy reply" text={() => replyText(session.snapshot.messages, run)} />
            <IconButton icon="retry" label="Regenerate" disabled={busy} onClick={regenerate} />
          </span>
        )}
      </div>
      {canSumUp && isAsking && <StopForm runId={run.id} onClose={() => setAsking(false)} />}
      {run.error && (
        <p class="run-error" dir="auto">
          {run.error}
        </p>
      )}
      <Problem text={action.problem} />
    </div>
  );
});
