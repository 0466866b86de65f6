import { memo } from "preact/compat";
import { useEffect, useMemo, useState } from "preact/hooks";

import type { Message, Run, Snapshot } from "../../src/index.ts";
import { childrenOf } from "../session/children.ts";
import { serverNow } from "../session/clock.ts";
import { excerpt } from "../session/parts.ts";
import { durationOf, formatDuration, stepsOf, workingRun } from "../session/runs.ts";
import { runStatus } from "../session/runStatus.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { InvocationView, Usage } from "./InvocationView.tsx";

/** The browser checks at each frame whether a run is in view. Past these, it checks them as one. */
const RECENT_RUNS = 20;

export function Timeline({ snapshot, temporalUi }: { snapshot: Snapshot; temporalUi: string }) {
  const { runs, messages } = snapshot;
  // Tokens change `messages` but no question, so they need not rebuild the list.
  const list = useMemo(() => {
    const questions = new Map(messages.map((message) => [message.key, message]));
    const working = workingRun(runs);
    const views = runs
      .toReversed()
      .map((run) => (
        <RunView
          key={run.id}
          run={run}
          question={questions.get(run.parent ?? "")}
          queued={run.status === "active" && run !== working}
          temporalUi={temporalUi}
        />
      ));
    return (
      <ol class="runs" reversed tabIndex={0} aria-label="Runs, newest first">
        {views.slice(0, RECENT_RUNS)}
        {views.length > RECENT_RUNS && (
          <li class="earlier">
            <ol aria-label="Earlier runs">{views.slice(RECENT_RUNS)}</ol>
          </li>
        )}
      </ol>
    );
  }, [runs, messages.length, temporalUi]);
  return (
    <>
      <h2 class="panel-title">Timeline</h2>
      {runs.length === 0 ? <Legend /> : list}
    </>
  );
}

function Legend() {
  return (
    <dl class="legend">
      <dt>Run</dt>
      <dd>One reply. Send a message and it appears here.</dd>
      <dt>Workflow</dt>
      <dd>Drives the run. A new one takes over after an approval.</dd>
      <dt>Step</dt>
      <dd>One model call or tool call, as a Temporal activity.</dd>
      <dt>Attempt</dt>
      <dd>One try at a step. A retry replaces what the last try wrote.</dd>
    </dl>
  );
}

interface RunViewProps {
  run: Run;
  question?: Message;
  queued: boolean;
  temporalUi: string;
}

const RunView = memo(function RunView({ run, question, queued, temporalUi }: RunViewProps) {
  const now = useNow(run.status === "active");
  const { snapshot } = useCurrentSession();
  const { tone, label } = runStatus(run, snapshot, queued);
  const steps = stepsOf(run);
  const hasChildren = steps.some(
    ({ toolCallId }) => toolCallId && childrenOf(snapshot.messages).has(toolCallId),
  );
  return (
    <li class="run">
      <h3 dir="auto">{question ? excerpt(question) : "Run"}</h3>
      <p class="run-summary">
        <span class={`status ${tone}`}>{label}</span>
        <span class="duration">{formatDuration(durationOf(run, now))}</span>
        <Usage attempts={steps.flatMap((step) => step.attempts)} hasChildren={hasChildren} />
      </p>
      {run.invocations.map((invocation, index) => (
        <InvocationView key={index} {...{ invocation, now, temporalUi }} />
      ))}
    </li>
  );
});

function useNow(ticking: boolean): number {
  const [, tick] = useState(0);
  useEffect(() => {
    if (!ticking) return;
    const calm = matchMedia("(prefers-reduced-motion: reduce)").matches;
    const timer = setInterval(() => tick(Date.now()), calm ? 1000 : 100);
    return () => clearInterval(timer);
  }, [ticking]);
  return serverNow();
}
