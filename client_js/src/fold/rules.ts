/** The one set of rules, as in `stepwire.fold.rules`. Both pass the same cases. */

import {
  type AgentEvent,
  agentType,
  type Answer,
  type Cancel,
  type Event,
  isAgentEvent,
  type Opening,
  type Output,
  type Regenerate,
  type StepStart,
  type UserPart,
} from "../wire/events.ts";
import { may } from "../wire/identity.ts";
import { type ChannelMessage, isText } from "../wire/message.ts";
import { isPending, isResult, isUndecided, type RunState, type State } from "./state.ts";

/** What becomes of an event and, for a refusal, why. */
export interface Verdict {
  readonly kind: "count" | "ignore" | "refuse";
  readonly reason: string;
}

export const COUNT: Verdict = { kind: "count", reason: "" };
const IGNORE: Verdict = { kind: "ignore", reason: "" };

const DECIDED = "This tool call was already decided";
const ONLY_TEXT = "A stream takes only text, with its headers repeated.";
const TAKEN_OVER = "A later attempt has taken over this step.";

function refuse(reason: string): Verdict {
  return { kind: "refuse", reason };
}

/**
 * The verdict on `message`, which decodes to `event`. Changes nothing.
 *
 * An event about a run that `state` has never met is ignored rather than refused: the run's start
 * may have expired here while other readers still know it.
 */
export function judge(state: State, message: ChannelMessage, event: Event | undefined): Verdict {
  if (!event) return IGNORE;
  if (message.serial && message.serial <= state.lastSerial) {
    return message.action === "create" ? IGNORE : judgeChange(state, event);
  }
  const fromAgent = event.sender === state.agentId;
  if (!fromAgent && (agentType(message.name) || isAgentEvent(event))) {
    return refuse(`Only the agent may publish ${message.name ?? "appends"}.`);
  }
  switch (event.type) {
    case "malformed":
      return fromAgent ? IGNORE : refuse(event.problem);
    case "cancel":
      return judgeCancel(state, event);
    case "answer":
      return judgeAnswer(state, event);
    case "user-part":
    case "regenerate":
      return judgeInput(state, event);
    case "run-start":
      return judgeStart(state, event);
  }
  const run = state.runs.get(event.runId);
  if (run) return judgeInOpenRun(run, event);
  if (state.ended.has(event.runId)) return judgeAfterEnd(state, event);
  return event.type === "run-resume" ? COUNT : IGNORE;
}

function judgeChange(state: State, event: Event): Verdict {
  if (state.streams.has(event.serial)) {
    if (event.sender !== undefined && event.sender !== state.agentId) {
      return refuse("Only the agent may change its messages.");
    }
    return event.type === "output" && isText(event.data ?? "") ? COUNT : refuse(ONLY_TEXT);
  }
  if (event.type === "malformed" || (event.type === "output" && !state.hasMet(event.runId))) {
    return IGNORE;
  }
  return refuse("This message is closed: its stream, its attempt or its run has ended.");
}

function judgeCancel(state: State, cancel: Cancel): Verdict {
  if (!may(cancel.sender, "cancel")) return refuse("This caller may not cancel.");
  const runId = state.cancelledRun(cancel);
  const run = state.runs.get(runId);
  if (run) return run.cancelled ? IGNORE : COUNT;
  return !state.ended.has(runId) && (runId || cancel.inputId) ? COUNT : IGNORE;
}

function judgeInput(state: State, event: UserPart | Regenerate): Verdict {
  if (!may(event.sender, "send")) return refuse("This caller may not send.");
  if (state.messageIds.has(event.messageId) && !joinsOpenMessage(state, event)) {
    return refuse(`The message id '${event.messageId}' is taken.`);
  }
  return event.type === "user-part" && event.runId && !state.hasMet(event.runId) ? IGNORE : COUNT;
}

function joinsOpenMessage({ openMessage }: State, event: UserPart | Regenerate): boolean {
  const fields = ["messageId", "sender", "eventId", "runId"] as const;
  return (
    event.type === "user-part" && fields.every((field) => openMessage?.[field] === event[field])
  );
}

function judgeAnswer(state: State, answer: Answer): Verdict {
  const isApproval = answer.decision === "approved" || answer.decision === "denied";
  if (!may(answer.sender, isApproval ? "approve" : "send")) {
    return refuse("This caller may not answer this tool call.");
  }
  const runId = state.answeredRun(answer);
  if (state.ended.has(runId)) return refuse(`${DECIDED}: its run has ended.`);
  const run = state.runs.get(runId);
  if (!run) return IGNORE;
  const call = run.calls.get(answer.callId);
  if (!call) return refuse(`The run has no tool call '${answer.callId}'.`);
  if (!isUndecided(call)) return refuse(`${DECIDED} (${call.decision ?? "finished"}).`);
  if (run.cancelled) return refuse(`${DECIDED}: its run was stopped.`);
  if (run.suspension && state.overtaken(run)) {
    return refuse(`${DECIDED}: a newer message closed it.`);
  }
  const expiresAt = run.suspension?.expiresAt;
  if (expiresAt && answer.timestamp > expiresAt && answer.sender !== state.agentId) {
    return refuse(`${DECIDED}: it expired.`);
  }
  const isAwaited = call.asked || call.browser || (run.suspension && isPending(call));
  if (isApproval !== call.asked || !isAwaited) {
    return refuse(`This tool call is not waiting for ${isApproval ? "an approval" : "a result"}.`);
  }
  const { messageId } = answer;
  if (answer.fork) {
    const isNew = !state.messageIds.has(messageId);
    if (!(run.suspension && (isNew || state.forks.get(messageId) === runId))) {
      return refuse("A fork needs a suspended run and a new message id.");
    }
  } else if (messageId !== call.messageId && messageId !== answer.runId) {
    return refuse("An answer must name the message that holds its tool call.");
  }
  return COUNT;
}

function judgeStart(state: State, { runId, inputId = "" }: Opening): Verdict {
  if (state.runs.get(runId)?.suspension) return refuse("A start cannot reopen a suspended run.");
  if (state.hasMet(runId)) return IGNORE;
  if (state.served.has(inputId)) return refuse("Another run already answers this input.");
  const trunkId = state.forks.get(inputId);
  if (trunkId && !state.runs.get(trunkId)?.suspension) {
    return refuse("The run that this fork continues is no longer suspended.");
  }
  return COUNT;
}

function judgeAfterEnd(state: State, event: AgentEvent): Verdict {
  const repeatsEnd = event.type === "run-end" && event.reason === state.ended.get(event.runId);
  if (repeatsEnd || event.type === "run-resume" || event.type === "step-end") return IGNORE;
  return refuse("The run has ended.");
}

function judgeInOpenRun(run: RunState, event: AgentEvent): Verdict {
  const isHolder = event.invocationId === run.invocations.at(-1);
  if (event.type === "run-resume") {
    if (run.suspension && !run.invocations.includes(event.invocationId)) return COUNT;
    if (!run.suspension && isHolder) return IGNORE;
    return refuse("The run is not waiting for this invocation.");
  }
  if (event.type === "step-end") {
    const step = run.steps.get(event.stepId);
    const isOpen = step?.startSerial === event.startSerial && !step.ending;
    return isOpen && !run.suspension ? COUNT : IGNORE;
  }
  if (event.invocationId && !isHolder) return refuse("The run belongs to another invocation.");
  if (event.type === "run-end") return COUNT;
  // Ending a suspended run starts with closing its calls.
  const closesCall = event.type === "output" && isResult(event) && !event.stepId;
  if (run.suspension && !closesCall) {
    return event.type === "run-suspend" ? IGNORE : refuse("The run is suspended.");
  }
  if (event.type === "step-start") return judgeStepStart(run, event);
  return event.type === "output" ? judgeOutput(run, event) : COUNT;
}

function judgeStepStart(run: RunState, start: StepStart): Verdict {
  const step = run.steps.get(start.stepId);
  if (!step?.rank || !start.rank) return COUNT; // the stock rule: the newest start wins
  if (start.rank <= step.rank) return refuse(TAKEN_OVER);
  if (step.ending === "complete" && !start.seal) return refuse("This step is already complete.");
  return COUNT;
}

function judgeOutput(run: RunState, output: Output): Verdict {
  if (output.status && !isText(output.data ?? "")) return refuse(ONLY_TEXT);
  const step = run.steps.get(output.stepId ?? "");
  if (step && output.startSerial) {
    if (output.startSerial !== step.startSerial) return refuse(TAKEN_OVER);
    return step.ending ? refuse("This attempt has ended.") : COUNT;
  }
  const call = run.calls.get(output.codec.toolCallId ?? "");
  if (call?.resultBy !== undefined && isResult(output)) {
    return refuse("This tool call already has its result.");
  }
  return COUNT;
}
