/** What the rules remember of a channel: ids and statuses, never content. */

import {
  type Answer,
  type Cancel,
  type Decision,
  type Event,
  isTransient,
  type Opening,
  type Output,
  type RunReason,
  type RunSuspend,
  type StepReason,
  type StepStart,
  type UserPart,
} from "../wire/events.ts";

const RESULT_KINDS: unknown[] = [
  "tool-output-available",
  "tool-output-error",
  "tool-output-denied",
  "tool-input-error",
];

/** Whether `output` is the last word on its tool call. */
export function isResult({ codec }: Output): boolean {
  return RESULT_KINDS.includes(codec.kind) && codec.preliminary !== "true";
}

/** The winning attempt of a step. */
interface StepState {
  startSerial: string;
  rank: string | undefined;
  ending?: StepReason;
}

/** A tool call. `madeBy` and `resultBy` are step ids, or "" outside any step. */
export interface CallState {
  messageId: string;
  madeBy: string;
  browser: boolean;
  /** Whether the agent's side has said that it will get the result: `providerExecuted`. */
  delegated: boolean;
  asked: boolean;
  decision?: Decision;
  resultBy?: string;
}

export function isUndecided(call: CallState): boolean {
  return !call.decision && call.resultBy === undefined;
}

/** Whether a suspension waits for a client to answer it. */
export function isPending(call: CallState): boolean {
  return isUndecided(call) && (call.asked || call.browser || !call.delegated);
}

/** A run that has not ended. Runs take their turns in the order of `queuedAt`. */
export class RunState {
  invocations: (string | undefined)[] = [];
  cancelled = false;
  suspension?: RunSuspend;
  readonly steps = new Map<string, StepState>();
  readonly calls = new Map<string, CallState>();

  constructor(readonly queuedAt: string) {}
}

/** The value at a key that an event which counts cannot lack. */
export function known<T>(map: ReadonlyMap<string, T>, key: string): T {
  return map.get(key) as T;
}

export class State {
  lastSerial = "";
  readonly runs = new Map<string, RunState>();
  readonly ended = new Map<string, RunReason>();
  /** The creation of each stream that may still grow, by serial. */
  readonly streams = new Map<string, Output>();
  readonly messageIds = new Set<string>();
  /** The run that answers each input, by the input's message id. */
  readonly served = new Map<string, string>();
  /** The run that each fork continues, by the fork's message id. */
  readonly forks = new Map<string, string>();
  /** Run ids and input ids that were cancelled before their run started. */
  readonly earlyCancels = new Set<string>();
  /** The user's message that more parts may join: its parts arrive back to back. */
  openMessage?: UserPart;

  constructor(readonly agentId: string | undefined) {}

  hasMet(runId: string): boolean {
    return this.runs.has(runId) || this.ended.has(runId);
  }

  /** The run that `answer` is for. A stock client knows a fork by its message id at first. */
  answeredRun(answer: Answer): string {
    return this.forks.get(answer.runId) ?? answer.runId;
  }

  /** The run that `cancel` is for, or "" if that cannot be told yet. */
  cancelledRun({ runId, inputId }: Cancel): string {
    const name = runId ?? inputId ?? "";
    return this.served.get(name) ?? this.forks.get(name) ?? runId ?? "";
  }

  /** Whether a later message is waiting, so that `run` can no longer wait for answers. */
  overtaken(run: RunState): boolean {
    return [...this.runs.values()].some((other) => other.queuedAt > run.queuedAt);
  }

  /** Takes in an event that counts. */
  advance(event: Event): void {
    // History holds neither appends nor transient chunks, so they must not sway a later verdict.
    if (event.type === "output" && this.streams.has(event.serial)) {
      if (event.status !== "streaming") this.streams.delete(event.serial);
      return;
    }
    if (event.type === "output" && isTransient(event.codec)) return;
    this.openMessage = event.type === "user-part" ? event : undefined;
    switch (event.type) {
      case "output":
        return this.#takeOutput(event);
      case "answer":
        return this.#takeAnswer(event);
      case "user-part":
      case "regenerate":
        this.messageIds.add(event.messageId);
        return;
      case "cancel": {
        const run = this.runs.get(this.cancelledRun(event));
        if (run) run.cancelled = true;
        else this.earlyCancels.add(event.runId ?? event.inputId ?? "");
        return;
      }
      case "run-start":
        return this.#startRun(event);
      case "run-resume": {
        // A run is unknown here when its start has expired from the channel's history.
        const run = this.runs.get(event.runId) ?? new RunState(event.serial);
        this.runs.set(event.runId, run);
        run.invocations.push(event.invocationId);
        run.suspension = undefined;
        return;
      }
      case "run-suspend":
        known(this.runs, event.runId).suspension = event;
        return this.#closeStreams(event.runId);
      case "run-end":
        this.runs.delete(event.runId);
        this.ended.set(event.runId, event.reason);
        return this.#closeStreams(event.runId);
      case "step-start":
        return this.#startStep(event);
      case "step-end":
        known(known(this.runs, event.runId).steps, event.stepId).ending = event.reason;
        return this.#closeStreams(event.runId, event.stepId);
    }
  }

  #takeAnswer(answer: Answer): void {
    const runId = this.answeredRun(answer);
    known(known(this.runs, runId).calls, answer.callId).decision = answer.decision;
    if (answer.fork) {
      this.forks.set(answer.messageId, runId);
      this.messageIds.add(answer.messageId);
    }
  }

  #startRun({ runId, inputId = "", invocationId, serial }: Opening): void {
    let run = new RunState(serial);
    const trunkId = this.forks.get(inputId);
    if (trunkId) {
      run = known(this.runs, trunkId);
      this.runs.delete(trunkId);
      this.ended.set(trunkId, "complete");
    }
    run.invocations = [invocationId];
    run.suspension = undefined;
    for (const name of [runId, inputId]) {
      if (this.earlyCancels.delete(name)) run.cancelled = true;
    }
    this.runs.set(runId, run);
    if (inputId) this.served.set(inputId, runId);
  }

  #startStep({ runId, stepId, serial, rank }: StepStart): void {
    const run = known(this.runs, runId);
    if (run.steps.has(stepId)) {
      this.#closeStreams(runId, stepId);
      for (const [callId, call] of run.calls) {
        if (call.madeBy === stepId) run.calls.delete(callId);
        else if (call.resultBy === stepId) call.resultBy = undefined;
      }
    }
    run.steps.set(stepId, { startSerial: serial, rank });
  }

  #takeOutput(output: Output): void {
    const { messageId, stepId = "" } = output;
    const { kind, toolCallId = "", clientExecuted } = output.codec;
    if (output.status === "streaming") this.streams.set(output.serial, output);
    this.messageIds.add(messageId);
    const { calls } = known(this.runs, output.runId);
    if (kind === "tool-input" || (kind === "tool-input-error" && !calls.has(toolCallId))) {
      const browser = clientExecuted === "true";
      const delegated = output.codec.providerExecuted === "true";
      calls.set(toolCallId, { messageId, madeBy: stepId, browser, delegated, asked: false });
    }
    const call = calls.get(toolCallId);
    if (call && kind === "tool-approval-request") call.asked = true;
    if (call && isResult(output)) call.resultBy = stepId;
  }

  #closeStreams(runId: string, stepId?: string): void {
    for (const [serial, stream] of this.streams) {
      if (stream.runId === runId && (!stepId || stream.stepId === stepId)) {
        this.streams.delete(serial);
      }
    }
  }
}
