/** The fold: channel messages in, in channel order; a conversation out. */

import { decode } from "../wire/decode.ts";
import {
  type Closing,
  type Event,
  isTransient,
  type Opening,
  type Output,
  type RunEnd,
  type RunSuspend,
  type StepEnd,
  type StepStart,
  type UserPart,
} from "../wire/events.ts";
import { AGENT_ID } from "../wire/identity.ts";
import { asText, type ChannelMessage } from "../wire/message.ts";
import { COUNT, judge, type Verdict } from "./rules.ts";
import { type Attempt, Run } from "./run.ts";
import { known, State } from "./state.ts";
import { Draft } from "./transcript.ts";
import { Question, Tree } from "./tree.ts";

/** What one delivery did. It has no verdict if its version was already known. */
export interface Outcome {
  event?: Event;
  verdict?: Verdict;
  /** The run that changed. */
  run?: Run;
  /** The only message that changed, when a stream grew. */
  grown?: Draft;
}

interface OpenStream {
  run: Run;
  entry: Output;
  version: string;
}

/** Everything that one channel has said. */
export class Conversation {
  readonly state: State;
  readonly tree = new Tree();
  readonly runs = new Map<string, Run>();
  /** The verdicts on clients' events, by event id. */
  readonly received = new Map<string, Verdict>();
  readonly #streams = new Map<string, OpenStream>();

  /** `agentId` is the client id trusted as the agent. Null trusts messages that have none. */
  constructor(agentId: string | null = AGENT_ID) {
    this.state = new State(agentId ?? undefined);
  }

  /** Nothing that was applied before this serial can change any more. */
  get settledSerial(): string {
    const [oldestOpen = this.state.lastSerial] = this.state.streams.keys();
    return oldestOpen;
  }

  apply(message: ChannelMessage): Outcome {
    const { state } = this;
    const stream = this.#streams.get(message.serial);
    if (stream && message.version <= stream.version) return {};
    const event = decode(message);
    const verdict = judge(state, message, event);
    if (message.serial > state.lastSerial) state.lastSerial = message.serial;
    if (event && "eventId" in event && event.eventId && !this.received.has(event.eventId)) {
      this.received.set(event.eventId, verdict);
    }
    if (!event || verdict !== COUNT) return { event, verdict };
    state.advance(event);
    if (stream && event.type === "output") {
      return { event, verdict, run: stream.run, grown: this.#grow(stream, event, message.version) };
    }
    const run = this.#take(event, message.version);
    for (const serial of this.#streams.keys()) {
      if (!state.streams.has(serial)) this.#streams.delete(serial);
    }
    return { event, verdict, run };
  }

  #take(event: Event, version: string): Run | undefined {
    switch (event.type) {
      case "output":
        return this.#takeOutput(event, version);
      case "user-part":
        return this.#takeUserPart(event);
      case "answer": {
        const run = known(this.runs, this.state.answeredRun(event));
        run.transcript.add(event);
        return run;
      }
      case "cancel": {
        const run = this.runs.get(this.state.cancelledRun(event));
        if (run) run.cancelRequested = true;
        return run;
      }
      case "run-start":
      case "run-resume":
        return this.#open(event);
      case "run-suspend":
      case "run-end":
        return close(known(this.runs, event.runId), event);
      case "step-start":
        return startStep(known(this.runs, event.runId), event);
      case "step-end":
        return endStep(known(this.runs, event.runId), event);
    }
    return undefined;
  }

  #takeOutput(output: Output, version: string): Run {
    const run = known(this.runs, output.runId);
    // A stream's creation carries no text, but history gives it whole, as an update.
    const text = output.action === "create" ? "" : asText(output.data);
    const entry = output.status ? { ...output, data: text } : output;
    if (isTransient(output.codec)) return run;
    if (output.status === "streaming") this.#streams.set(output.serial, { run, entry, version });
    this.#add(run, entry);
    return run;
  }

  #grow(stream: OpenStream, change: Output, version: string): Draft | undefined {
    const { entry } = stream;
    entry.data = (change.action === "append" ? asText(entry.data) : "") + asText(change.data);
    entry.status = change.status ?? "cancelled";
    entry.codec = change.codec;
    stream.version = version;
    if (entry.status !== "streaming") this.#streams.delete(entry.serial);
    return stream.run.transcript.refresh(entry);
  }

  #takeUserPart(event: UserPart): Run | undefined {
    if (event.runId) {
      const run = known(this.runs, event.runId);
      this.#add(run, event);
      return run;
    }
    const owner = this.tree.owners.get(event.messageId);
    const question =
      owner instanceof Question
        ? owner
        : new Question(new Draft(event.messageId, event.uiId, "user"), event.parent);
    if (question !== owner) this.tree.addQuestion(question, event.forkOf);
    question.drafts[0].parts.push(event.part);
    return undefined;
  }

  #add(run: Run, entry: Output | UserPart): void {
    run.transcript.add(entry);
    if (!this.tree.owners.has(entry.messageId)) this.tree.owners.set(entry.messageId, run);
  }

  #open(event: Opening): Run {
    let run = this.runs.get(event.runId);
    const trunkId = this.state.forks.get(event.inputId ?? "");
    if (!run && trunkId && event.type === "run-start") {
      run = known(this.runs, trunkId);
      this.#renameForFork(run, event);
    }
    if (!run) {
      run = new Run(event);
      this.tree.addRun(run);
    }
    this.runs.set(event.runId, run);
    run.openings.push(event);
    run.id = event.runId;
    run.status = "active";
    run.cancelRequested = known(this.state.runs, event.runId).cancelled;
    return run;
  }

  /** A fork is the same reply under new ids. Its content comes from the log, not the seed. */
  #renameForFork(run: Run, start: Opening): void {
    const { transcript } = run;
    const { owners } = this.tree;
    const answer = transcript.entries
      .filter((entry) => entry.type === "answer")
      .find((entry) => entry.fork && entry.messageId === start.inputId);
    if (!answer) return;
    const newKeys = new Map<string, string>();
    const rename = (draft: Draft, key: string) => {
      newKeys.set(draft.key, key);
      owners.set(key, run);
    };
    run.drafts.forEach((draft, index) => {
      const key = answer.forkIds[index];
      if (key && !owners.has(key) && key !== answer.messageId) rename(draft, key);
    });
    const call = transcript.calls.get(answer.callId);
    if (call) rename(call.draft, answer.messageId);
    transcript.rename(newKeys);
  }
}

function startStep(run: Run, start: StepStart): Run {
  const attempts = run.steps.get(start.stepId) ?? [];
  const previous = attempts.at(-1);
  if (previous) {
    previous.status = "superseded";
    previous.endedAt ??= start.timestamp;
    run.transcript.withdraw(start.stepId);
  }
  run.steps.set(start.stepId, [...attempts, { start, status: "active" }]);
  return run;
}

function endStep(run: Run, end: StepEnd): Run {
  const attempts = known(run.steps, end.stepId).slice(-1);
  cutStreams(run, attempts, end);
  for (const attempt of attempts) {
    attempt.status = end.reason;
    attempt.endedAt = end.timestamp;
    attempt.end = end;
  }
  return run;
}

function close(run: Run, event: RunSuspend | RunEnd): Run {
  const unfinished = [...run.steps.values()].flat().filter(({ status }) => status === "active");
  cutStreams(run, unfinished, event);
  run.closings.push(event);
  run.status = event.type === "run-end" ? event.reason : "suspended";
  for (const attempt of unfinished) {
    attempt.status = run.status === "error" ? "failed" : "cancelled";
    attempt.endedAt = event.timestamp;
  }
  return run;
}

function cutStreams(run: Run, attempts: Attempt[], { streamLengths }: Closing): void {
  if (!streamLengths || attempts.length === 0) return;
  const starts = new Set<string | undefined>(attempts.map(({ start }) => start.serial));
  for (const entry of run.transcript.entries) {
    if (entry.type === "output" && entry.status && starts.has(entry.startSerial)) {
      const codePoints = Array.from(asText(entry.data));
      entry.data = codePoints.slice(0, streamLengths[entry.serial] ?? 0).join("");
      entry.status = "cancelled";
    }
  }
  run.transcript.rebuild();
}
