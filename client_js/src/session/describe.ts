/** The fold's runs and messages, as snapshots show them. */

import type { Conversation } from "../fold/conversation.ts";
import { type Attempt as FoldedAttempt, isPending, type Run as FoldedRun } from "../fold/run.ts";
import type { Draft } from "../fold/transcript.ts";
import type { Attempt, Branch, Invocation, Message, NotTaken, PendingCall, Run } from "../types.ts";
import { AGENT_ID, callerId } from "../wire/identity.ts";
import { type ChannelMessage, defined } from "../wire/message.ts";

const STOP_STEP = "stepwire-stop";

export function describeRun(run: FoldedRun, conversation: Conversation, branch?: Branch): Run {
  const { id, status, parent, cancelRequested, error } = run;
  return defined({
    id,
    status,
    parent,
    cancelRequested,
    error,
    output: outputOf(run),
    retries: run.first.retries,
    outage: outageOf(run),
    expiresAt: run.suspension?.expiresAt,
    pendingCalls: pendingCalls(run, conversation),
    decisions: run.transcript.taken.flatMap((entry) =>
      entry.type === "answer"
        ? defined({ toolCallId: entry.callId, outcome: entry.decision, sender: senderOf(entry) })
        : [],
    ),
    invocations: invocations(run),
    branch,
  });
}

/** Only the agent is believed when it speaks for a caller. */
function senderOf({ sender, transport }: ChannelMessage): string | undefined {
  return callerId(sender === AGENT_ID ? transport["run-client-id"] : sender) || undefined;
}

function outageOf({ status, cancelRequested, steps }: FoldedRun): Run["outage"] {
  if (status !== "active" || cancelRequested || steps.has(STOP_STEP)) return undefined;
  for (const attempts of steps.values()) {
    const end = attempts.at(-1)?.closing;
    if (end?.retryReason && end.retryAfter !== undefined) {
      return { reason: end.retryReason, retryAt: end.timestamp + end.retryAfter };
    }
  }
  return undefined;
}

function outputOf({ status, steps, drafts }: FoldedRun): unknown {
  if (status !== "complete" || steps.has(STOP_STEP)) return undefined;
  const outputs = drafts.flatMap(({ parts }) =>
    parts.flatMap((part) => (part.type === "data-output" ? [part.data] : [])),
  );
  return outputs.at(-1);
}

/** Calls are listed only once the run has suspended: until then a retry may withdraw them. */
function pendingCalls(run: FoldedRun, conversation: Conversation): PendingCall[] {
  if (!run.suspension || conversation.hasStoppedWaiting(run)) return [];
  return [...run.calls]
    .filter(([, call]) => isPending(call))
    .map(([toolCallId, call]) =>
      defined({
        toolCallId,
        needs: call.approvalId === undefined ? "result" : "approval",
        approver: call.approver || undefined,
      }),
    );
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
      steps: [...steps.values()].flatMap((attempts) => {
        const first = attempts[0]?.opening;
        if (!first || !isWithin(first)) return [];
        const { stepId: id, label, callId: toolCallId } = first;
        // A workflow records a final failure with a start of its own, which has no label.
        const real = attempts.filter(({ opening }) => !opening.seal && (opening.label ?? !label));
        const failed = real.at(-1) !== attempts.at(-1) && real.at(-1);
        const described = real.map((attempt) => describeAttempt(attempt, attempt === failed));
        return defined({ id, label, toolCallId, attempts: described });
      }),
    });
  });
}

function describeAttempt(attempt: FoldedAttempt, hasFailed: boolean): Attempt {
  const { status, opening, endedAt, closing } = attempt;
  return defined({
    status: hasFailed ? "failed" : status,
    startedAt: opening.timestamp,
    endedAt,
    usage: closing?.usage,
    model: closing?.model,
    finishReason: closing?.finishReason,
    error: closing?.errorMessage,
    approvals: closing?.approvals,
  });
}

export function describeMessage(
  draft: Draft,
  run?: FoldedRun,
  branch?: Branch,
  notTaken?: NotTaken,
): Message {
  const { key, id, role, parts, metadata, refusal, input } = draft;
  return defined({
    key,
    id,
    role,
    parts: [...parts],
    metadata,
    sender: input && senderOf(input),
    isNews: (input?.sender === AGENT_ID && input.transport.news === "true") || undefined,
    delivery: "sent",
    notTaken: refusal ? "refused" : notTaken,
    refusal,
    runId: run?.id,
    runStatus: run?.status,
    steer: run && role === "user" ? steerState(draft, run) : undefined,
    branch,
  });
}

function steerState({ key, refusal }: Draft, run: FoldedRun): Message["steer"] {
  if (refusal) return "unconsumed";
  if (run.drafts.some((draft) => draft.steers.has(key))) return "consumed";
  return run.status === "active" || run.status === "suspended" ? "pending" : "unconsumed";
}
