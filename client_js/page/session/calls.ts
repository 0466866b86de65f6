// How a tool call stands. Its part alone cannot tell: `input-available` only means "no result yet".

import { NOT_RUN } from "../../src/fold/run.ts";
import type { Attempt, Decision, PendingCall, Run, Snapshot, ToolPart } from "../../src/index.ts";
import { type Child, childStatus } from "./children.ts";
import { isOpen, may, type Status, stepsOf } from "./runs.ts";

/** What a run knows of one of its calls. */
export interface Call {
  pending?: PendingCall;
  /** The latest attempt at running it. */
  attempt?: Attempt;
  /** How many approvals its run's steps have said that it needs. */
  approvals: number;
  readonly decisions: Decision[];
}

/** The errors with which the server closes a call, though nothing went wrong in it. */
const INTERRUPTED = /^Interrupted: the reply ended while this call ran/;
const CUT_OFF = /^The reply was cut off .* so this call was not run\.$/;

const known = new WeakMap<Run, Map<string, Call>>();

export function callOf(run: Run | undefined, toolCallId: string): Call {
  if (run && !known.has(run)) known.set(run, callsOf(run));
  return (run && known.get(run)?.get(toolCallId)) ?? { approvals: 0, decisions: [] };
}

function callsOf(run: Run): Map<string, Call> {
  const calls = new Map<string, Call>();
  function call(id: string): Call {
    const found = calls.get(id) ?? { approvals: 0, decisions: [] };
    calls.set(id, found);
    return found;
  }

  for (const { toolCallId, attempts } of stepsOf(run)) {
    if (toolCallId) call(toolCallId).attempt = attempts.at(-1);
    for (const id of attempts.at(-1)?.approvals ?? []) call(id).approvals += 1;
  }
  for (const decision of run.decisions) call(decision.toolCallId).decisions.push(decision);
  for (const pending of run.pendingCalls) call(pending.toolCallId).pending = pending;
  return calls;
}

export function mayAnswer(snapshot: Snapshot, call: PendingCall): boolean {
  const { needs, approver } = call;
  if (approver && !snapshot.caller?.roles.includes(approver)) return false;
  return may(snapshot, needs === "approval" || isInterrupt(call) ? "approve" : "send");
}

/** Whether it stands for a graph's interrupt or breakpoint. */
function isInterrupt({ toolCallId }: PendingCall): boolean {
  return toolCallId.startsWith("interrupt-");
}

export function callStatus(part: ToolPart, run?: Run, child?: Child): Status {
  const call = callOf(run, part.toolCallId);
  if (call.pending) return { tone: "suspended", label: needOf(call.pending) };
  if (child) return childStatus(child, run);
  if (part.state === "output-denied") {
    const note = part.approval?.reason;
    const isByNobody = call.decisions.length > 0 && !call.decisions.at(-1)?.sender;
    return isByNobody ? notRun(note) : { tone: "cancelled", label: "Denied" };
  }
  if (part.state === "output-error") return afterError(part.errorText ?? "", call, run);
  // The answer to a call's question stands as its output until the call has run again.
  const hasAsked = call.attempt?.finishReason === "tool-calls";
  const isRunning = call.attempt?.status === "active";
  if (part.state === "output-available" && !part.preliminary && !isRunning) {
    return hasAsked && isOpen(run)
      ? { tone: "suspended", label: "Answered" }
      : { tone: "complete", label: "Done" };
  }
  return isOpen(run) ? beforeResult(part, call, run) : { tone: "cancelled", label: "Unfinished" };
}

function needOf({ needs, approver }: PendingCall): string {
  if (approver) return `Needs approval: ${approver}`;
  return needs === "approval" ? "Needs approval" : "Needs an answer";
}

function notRun(note?: string): Status {
  return { tone: "cancelled", label: "Not run", note };
}

function afterError(text: string, { decisions }: Call, run?: Run): Status {
  const decision = decisions.at(-1);
  if (decision?.outcome === "error") {
    return { tone: "cancelled", label: decision.sender ? "Declined" : "Not answered", note: text };
  }
  if (text === NOT_RUN) return notRun("The reply ended first.");
  if (CUT_OFF.test(text)) return notRun(text);
  if (!INTERRUPTED.test(text)) return { tone: "error", label: "Failed" };
  const label = run?.status === "error" ? "Interrupted" : "Stopped";
  return { tone: "cancelled", label, note: "It may have taken effect." };
}

function beforeResult(part: ToolPart, call: Call, run?: Run): Status {
  const { attempt, approvals, decisions } = call;
  const isActive = run?.status === "active";
  if (part.state === "input-streaming") return { tone: "active", label: "Preparing" };
  if (approvals > decisions.filter(({ outcome }) => outcome === "approved").length) {
    return { tone: "suspended", label: "Will ask first" };
  }
  if (attempt?.status === "failed") {
    return { tone: "active", label: "Attempt failed", note: attempt.error };
  }
  if (isActive && (attempt?.status === "active" || part.preliminary)) {
    return { tone: "active", label: "Running" };
  }
  // A graph or a provider runs its calls in no step, so the log does not say when they begin.
  if (!attempt && part.providerExecuted) {
    if (run?.pendingCalls.some(isInterrupt)) return { tone: "suspended", label: "Paused" };
    if (isActive) return { tone: "active", label: "Called" };
  }
  return { tone: "suspended", label: part.approval?.approved ? "Approved" : "Pending" };
}
