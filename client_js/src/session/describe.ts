/** The fold's runs and messages, as snapshots show them. */

import type { Attempt as FoldedAttempt, Run as FoldedRun } from "../fold/run.ts";
import { isPending, type State } from "../fold/state.ts";
import type { Draft } from "../fold/transcript.ts";
import type { Attempt, Branch, Invocation, Message, PendingCall, Run } from "../types.ts";
import { defined } from "../wire/message.ts";

export function describeRun(run: FoldedRun, state: State, branch: Branch | undefined): Run {
  const { id, status, parent, cancelRequested } = run;
  const closing = run.closings.at(-1);
  return defined({
    id,
    status,
    parent,
    cancelRequested,
    error: closing?.type === "run-end" ? closing.errorMessage : undefined,
    expiresAt: state.runs.get(id)?.suspension?.expiresAt,
    pendingCalls: pendingCalls(id, state),
    invocations: invocations(run),
    branch,
  });
}

/** Calls are listed only once the run has suspended: until then a retry may withdraw them. */
function pendingCalls(runId: string, state: State): PendingCall[] {
  const run = state.runs.get(runId);
  if (!run?.suspension || run.cancelled || state.overtaken(run)) return [];
  return [...run.calls]
    .filter(([, call]) => isPending(call))
    .map(([toolCallId, call]) => ({ toolCallId, needs: call.asked ? "approval" : "result" }));
}

function invocations({ openings, closings, steps }: FoldedRun): Invocation[] {
  return openings.map((opening, index) => {
    const next = openings[index + 1];
    const isWithin = ({ serial }: { serial: string }) =>
      serial > opening.serial && (!next || serial < next.serial);
    return defined({
      id: opening.invocationId,
      startedAt: opening.timestamp,
      endedAt: closings.find(isWithin)?.timestamp,
      steps: [...steps].flatMap(([id, attempts]) => {
        // A seal has no label, so a step is known by its first attempt.
        const first = attempts[0]?.start;
        if (!first || !isWithin(first)) return [];
        const { label, callId: toolCallId } = first;
        return defined({ id, label, toolCallId, attempts: attempts.map(describeAttempt) });
      }),
    });
  });
}

function describeAttempt({ status, start, endedAt, end }: FoldedAttempt): Attempt {
  const startedAt = start.timestamp;
  return defined({
    status,
    startedAt,
    endedAt,
    usage: end?.usage,
    finishReason: end?.finishReason,
  });
}

export function describeMessage(draft: Draft, run?: FoldedRun, branch?: Branch): Message {
  return {
    key: draft.key,
    ...draft.message,
    delivery: "sent",
    ...(run && { runId: run.id, runStatus: run.status }),
    ...(run && draft.role === "user" && { steer: steerState(draft, run) }),
    ...(branch && { branch }),
  };
}

function steerState({ key }: Draft, run: FoldedRun): Message["steer"] {
  if (run.drafts.some((draft) => draft.steers.has(key))) return "consumed";
  return run.status === "active" || run.status === "suspended" ? "pending" : "unconsumed";
}
