/** What a viewer knows of a run: its status, its steps and their attempts, and its messages. */

import type { AttemptStatus, RunStatus } from "../types.ts";
import type {
  Closing,
  Decision,
  Opening,
  Output,
  RunEnd,
  RunSuspend,
  StepEnd,
  StepStart,
} from "../wire/events.ts";
import { asText } from "../wire/message.ts";
import { type Draft, Transcript } from "./transcript.ts";

const RESULT_KINDS: unknown[] = [
  "tool-output-available",
  "tool-output-error",
  "tool-output-denied",
  "tool-input-error",
];

export interface Attempt {
  readonly opening: StepStart;
  status: AttemptStatus;
  endedAt?: number;
  closing?: StepEnd;
}

/** A tool call. `madeBy` and `resultBy` are step ids, or "" outside any step. */
export interface Call {
  messageId: string;
  madeBy: string;
  browser: boolean;
  /** Whether the agent's side has said that it will get the result: `providerExecuted`. */
  delegated: boolean;
  asked?: boolean;
  decision?: Decision;
  resultBy?: string;
}

/** Whether `output` is the last word on its tool call. */
export function isResult({ codec }: Output): boolean {
  return RESULT_KINDS.includes(codec.kind) && codec.preliminary !== "true";
}

/** Whether nothing has settled the call, and a suspension would wait for a client to. */
export function isPending(call: Call): boolean {
  const isUndecided = !call.decision && call.resultBy === undefined;
  return isUndecided && (call.asked || call.browser || !call.delegated);
}

/** One reply, across all of its invocations. */
export class Run {
  id: string;
  status: RunStatus = "active";
  cancelRequested = false;
  readonly parent: string | undefined;
  /** The events with which each invocation took the run and gave it up, oldest first. */
  readonly openings: Opening[] = [];
  readonly closings: (RunSuspend | RunEnd)[] = [];
  suspension?: RunSuspend;
  /** Each step's attempts, by step id. Only the last one's output is shown. */
  readonly steps = new Map<string | undefined, Attempt[]>();
  readonly calls = new Map<string, Call>();
  readonly transcript = new Transcript();

  /** Runs take their turns in the order of their `first` events. */
  constructor(readonly first: Opening) {
    this.id = first.runId;
    this.parent = first.parent;
  }

  get drafts(): Draft[] {
    return [...this.transcript.drafts.values()];
  }

  lastAttempt(stepId: string | undefined): Attempt | undefined {
    return this.steps.get(stepId)?.at(-1);
  }

  begin(opening: Opening): void {
    this.openings.push(opening);
    this.id = opening.runId;
    this.status = "active";
    this.suspension = undefined;
  }

  finish(closing: RunSuspend | RunEnd): void {
    this.closings.push(closing);
    this.status = closing.type === "run-end" ? closing.reason : "suspended";
    this.suspension = closing.type === "run-end" ? undefined : closing;
    for (const attempt of [...this.steps.values()].flat()) {
      if (attempt.status === "active") {
        this.#endAttempt(attempt, closing, this.status === "error" ? "failed" : "cancelled");
      }
    }
  }

  startStep(opening: StepStart): void {
    const { stepId } = opening;
    const previous = this.lastAttempt(stepId);
    if (previous) {
      previous.status = "superseded";
      previous.endedAt ??= opening.timestamp;
      this.transcript.withdraw(stepId);
      for (const [callId, call] of this.calls) {
        if (call.madeBy === stepId) this.calls.delete(callId);
        else if (call.resultBy === stepId) call.resultBy = undefined;
      }
    }
    this.steps.set(stepId, [...(this.steps.get(stepId) ?? []), { opening, status: "active" }]);
  }

  endStep(closing: StepEnd): void {
    const attempt = this.lastAttempt(closing.stepId) as Attempt;
    attempt.closing = closing;
    this.#endAttempt(attempt, closing, closing.reason);
  }

  /** Keeps track of the tool call that `output` is about, if there is one. */
  noteCall(output: Output): void {
    const { calls } = this;
    const { messageId, stepId = "", codec } = output;
    const { kind, toolCallId = "" } = codec;
    if (kind === "tool-input" || (kind === "tool-input-error" && !calls.has(toolCallId))) {
      const browser = codec.clientExecuted === "true";
      const delegated = codec.providerExecuted === "true";
      calls.set(toolCallId, { messageId, madeBy: stepId, browser, delegated });
    }
    const call = calls.get(toolCallId);
    if (call && kind === "tool-approval-request") call.asked = true;
    if (call && isResult(output)) call.resultBy = stepId;
  }

  #endAttempt(attempt: Attempt, closing: Closing, status: AttemptStatus): void {
    attempt.status = status;
    attempt.endedAt = closing.timestamp;
    if (!closing.streamLengths) return;
    for (const entry of this.transcript.taken) {
      if (entry.type === "output" && entry.status && entry.startSerial === attempt.opening.serial) {
        const codePoints = Array.from(asText(entry.data));
        entry.data = codePoints.slice(0, closing.streamLengths[entry.serial] ?? 0).join("");
        entry.status = "cancelled";
      }
    }
    this.transcript.rebuild();
  }
}
