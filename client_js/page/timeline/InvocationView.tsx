import type { Attempt, Invocation, Step } from "../../src/index.ts";
import { childrenOf } from "../session/children.ts";
import { formatDuration, isDecision, tokensOf } from "../session/runs.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Icon } from "../widgets/Icon.tsx";
import { ChildView } from "./ChildView.tsx";

interface InvocationViewProps {
  invocation: Invocation;
  now: number;
  temporalUi: string;
}

/** One workflow, with a bar for each attempt on that workflow's own time scale. */
export function InvocationView({ invocation, now, temporalUi }: InvocationViewProps) {
  const { id, startedAt, endedAt = now } = invocation;
  const url = id && `${temporalUi}/namespaces/default/workflows/${encodeURIComponent(id)}`;
  const share = (time: number) => `${(100 * time) / Math.max(endedAt - startedAt, 1)}%`;
  const session = useCurrentSession();

  function childRow({ id, toolCallId }: Step) {
    const child = toolCallId && childrenOf(session.snapshot.messages).get(toolCallId);
    if (!child) return null;
    const view = (its: Invocation) => (
      <InvocationView key={its.id} invocation={its} now={Date.now()} temporalUi={temporalUi} />
    );
    return (
      <li key={`${id} child`}>
        <ChildView child={child} view={view} />
      </li>
    );
  }

  function row(step: Step, attempt: Attempt, index: number) {
    const duration = (attempt.endedAt ?? endedAt) - attempt.startedAt;
    const replaced = index < step.attempts.length - 1;
    const Name = replaced ? "s" : "span";
    return (
      <li key={`${step.id} ${index}`} class={`attempt ${replaced ? "superseded" : attempt.status}`}>
        {/* The keyboard reaches the same address through the workflow's link. */}
        <a href={url} target="_blank" rel="noreferrer" tabIndex={-1} title={step.id}>
          <Name class="step-name">
            {step.label ?? "step"}
            {step.attempts.length > 1 && <small> attempt {index + 1}</small>}
          </Name>
          <span class="outcome">{replaced ? "superseded" : OUTCOMES[attempt.status]}</span>
          <Tokens attempts={[attempt]} />
          <span class="duration">{formatDuration(duration)}</span>
          <span class="track">
            <span style={{ left: share(attempt.startedAt - startedAt), width: share(duration) }} />
          </span>
        </a>
      </li>
    );
  }

  return (
    <div class="invocation">
      <p>
        <a href={url} target="_blank" rel="noreferrer" title={`Open ${id ?? ""} in Temporal`}>
          Workflow <code>{id?.slice(-8)}</code> <Icon name="external" />
        </a>
        <span class="duration">{formatDuration(endedAt - startedAt)}</span>
      </p>
      <ol>
        {invocation.steps.flatMap((step) =>
          isDecision(step) ? (
            <Decision key={step.id} label={step.label ?? ""} />
          ) : (
            [...step.attempts.map((attempt, index) => row(step, attempt, index)), childRow(step)]
          ),
        )}
      </ol>
    </div>
  );
}

function Decision({ label }: { label: string }) {
  const verdict = label.startsWith("denied") ? "denied" : "allowed";
  return (
    <li class={`decision ${verdict}`}>
      <b>Sandbox {verdict}</b>
      {label.slice(verdict.length)}
    </li>
  );
}

const OUTCOMES = {
  active: "running",
  complete: "",
  failed: "failed",
  cancelled: "stopped",
  superseded: "superseded",
};

export function Tokens({ attempts }: { attempts: readonly Attempt[] }) {
  const { input, output } = tokensOf(attempts);
  if (input + output === 0) return null;
  return (
    <span class="tokens" title="Tokens">
      {input.toLocaleString()} in · {output.toLocaleString()} out
      <span class="unseen"> tokens</span>
    </span>
  );
}
