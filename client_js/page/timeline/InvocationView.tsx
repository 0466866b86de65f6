import type { Attempt, Invocation, Step } from "../../src/index.ts";
import { childrenOf } from "../session/children.ts";
import { serverNow } from "../session/clock.ts";
import { formatDuration, isVerdict } from "../session/runs.ts";
import { formatUsage } from "../session/usage.ts";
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
      <InvocationView key={its.id} invocation={its} now={serverNow()} temporalUi={temporalUi} />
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
    const reason = reasonOf(attempt);
    const Name = replaced ? "s" : "span";
    return (
      <li key={`${step.id} ${index}`} class={`attempt ${replaced ? "superseded" : attempt.status}`}>
        {/* The keyboard reaches the same address through the workflow's link. */}
        <a href={url} target="_blank" rel="noreferrer" tabIndex={-1} title={step.id}>
          <Name class="step-name">
            {step.label ?? "step"}
            {step.attempts.length > 1 && <small> attempt {index + 1}</small>}
          </Name>
          <span class="outcome">{outcomeOf(attempt, step)}</span>
          <span class="duration">{formatDuration(duration)}</span>
          <span class="track">
            <span style={{ left: share(attempt.startedAt - startedAt), width: share(duration) }} />
          </span>
        </a>
        <Usage attempts={[attempt]} model={attempt.model} />
        {reason && (
          <p class="reason" dir="auto">
            {reason}
          </p>
        )}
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
          isVerdict(step) ? (
            <Verdict key={step.id} label={step.label ?? ""} />
          ) : (
            [...step.attempts.map((attempt, index) => row(step, attempt, index)), childRow(step)]
          ),
        )}
      </ol>
    </div>
  );
}

function Verdict({ label }: { label: string }) {
  const verdict = label.startsWith("denied") ? "denied" : "allowed";
  return (
    <li class={`decision ${verdict}`}>
      <b>Sandbox {verdict}</b>
      {label.slice(verdict.length)}
    </li>
  );
}

function outcomeOf({ status, error, approvals, finishReason }: Attempt, step: Step): string {
  switch (status) {
    case "active":
      return "running";
    case "cancelled":
      return "stopped";
    case "failed":
      return "failed";
    case "superseded":
      return error ? "failed" : "replaced";
    case "complete":
      if (finishReason === "length") return "cut off";
      if (finishReason === "content-filter") return "blocked";
      // A tool's step may end by asking a person, and the tool then runs in a later one.
      return step.toolCallId && (approvals?.length || finishReason === "tool-calls") ? "asked" : "";
  }
}

function reasonOf({ status, error }: Attempt): string | undefined {
  const unknown = "It gave no reason, as when it times out or its worker dies.";
  return status === "failed" || status === "superseded" ? (error ?? unknown) : undefined;
}

interface UsageProps {
  attempts: readonly Attempt[];
  model?: string;
  /** Whether they started sub-agents, whose usage is in sessions of their own. */
  hasChildren?: boolean;
}

export function Usage({ attempts, model, hasChildren }: UsageProps) {
  const usage = formatUsage(attempts);
  if (!usage && !model) return null;
  return (
    <span class="usage">
      {model && <span>{model}</span>}
      {usage && (
        <span title="Tokens, and their cost in US dollars">
          <span class={model ? "unseen" : undefined}>Tokens: </span>
          {usage}
          {hasChildren && ", not counting sub-agents"}
        </span>
      )}
    </span>
  );
}
