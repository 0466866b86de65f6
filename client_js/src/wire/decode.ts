/** Channel messages to typed events. */

import { type AgentEvent, agentType, type Answer, type Event, isTransient } from "./events.ts";
import {
  asObject,
  asText,
  type ChannelMessage,
  defined,
  isObject,
  isText,
  keepValues,
  parseJson,
} from "./message.ts";
import type { Part } from "./ui.ts";

type Unstamped<T> = T extends unknown ? Omit<T, "serial" | "timestamp" | "sender"> : never;

const ANSWER_KINDS: unknown[] = ["tool-approval-response", "tool-result", "tool-result-error"];

class Unreadable extends Error {}

/** The event in `message`: malformed if it is broken, undefined if it is not ours to read. */
export function decode(message: ChannelMessage): Event | undefined {
  const { name, serial, timestamp, sender } = message;
  let event: Unstamped<Event> | undefined;
  try {
    event = read(message);
    // Late joiners never see an ephemeral message, so it must not change the conversation.
    if (event && message.ephemeral && !(event.type === "output" && isTransient(event.codec))) {
      throw new Unreadable("only a transient data chunk may be ephemeral");
    }
  } catch (error) {
    if (!(error instanceof Unreadable)) throw error;
    event = { type: "malformed", problem: `Malformed ${name ?? "append"}: ${error.message}.` };
  }
  return event && Object.assign(event, { serial, timestamp, sender });
}

function read(message: ChannelMessage): Unstamped<Event> | undefined {
  const { name, action } = message;
  if (name === "ai-input") return readInput(message);
  if (name === "ai-cancel") {
    return {
      type: "cancel",
      eventId: header(message, "event-id"),
      runId: header(message, "run-id"),
      inputId: header(message, "input-codec-message-id"),
    };
  }
  // Hosted Ably may leave the name off an append.
  const type = name === undefined && action === "append" ? "output" : agentType(name);
  if (type && action === "other")
    throw new Unreadable("it is not a create, an append or an update");
  return type && readAgentEvent(type, message);
}

/** An empty header counts as absent. */
function header(message: ChannelMessage, name: string): string | undefined {
  return message.transport[name] || undefined;
}

function required(message: ChannelMessage, name: string): string {
  const value = header(message, name);
  if (!value) throw new Unreadable(`it has no ${name} header`);
  return value;
}

function isCount(value: unknown): value is number {
  return Number.isInteger(value) && (value as number) >= 0;
}

function counts(message: ChannelMessage, name: string): Record<string, number> | undefined {
  const value = parseJson(header(message, name));
  return isObject(value) ? keepValues(value, isCount) : undefined;
}

function readAgentEvent(type: AgentEvent["type"], message: ChannelMessage): Unstamped<AgentEvent> {
  const get = (name: string) => header(message, name);
  const shared = {
    runId: required(message, "run-id"),
    invocationId: get("invocation-id"),
    inputId: get("input-codec-message-id"),
    parent: get("parent"),
    streamLengths: counts(message, "stream-lengths"),
  };
  switch (type) {
    case "run-start":
      return { type, regenerates: get("msg-regenerate"), ...shared };
    case "run-resume":
      return { type, ...shared };
    case "run-suspend": {
      const time = parseJson(get("expires-at"));
      return { type, expiresAt: isCount(time) ? time : undefined, ...shared };
    }
    case "run-end": {
      const given = get("run-reason");
      const reason = given === "cancelled" || given === "error" ? given : "complete";
      return { type, reason, errorMessage: get("error-message"), ...shared };
    }
    case "step-start":
      return {
        type,
        stepId: required(message, "step-id"),
        rank: get("step-rank"),
        seal: get("step-seal") === "true",
        label: get("step-label"),
        callId: get("step-call"),
        ...shared,
      };
    case "step-end": {
      const given = get("step-reason");
      return {
        type,
        stepId: required(message, "step-id"),
        startSerial: required(message, "step-start-serial"),
        reason: given === "cancelled" || given === "failed" ? given : "complete",
        finishReason: get("step-finish-reason"),
        usage: counts(message, "step-usage"),
        ...shared,
      };
    }
    case "output": {
      const steers = parseJson(get("steer-codec-message-ids"));
      return {
        type,
        messageId: required(message, "codec-message-id"),
        codec: message.codec,
        data: message.data,
        action: message.action,
        status: get("status"),
        stepId: get("step-id"),
        startSerial: get("step-start-serial"),
        steers: Array.isArray(steers) ? steers.filter(isText) : undefined,
        ...shared,
      };
    }
  }
}

function readInput(message: ChannelMessage): Unstamped<Event> {
  const { transport, codec } = message;
  const shared = {
    messageId: required(message, "codec-message-id"),
    eventId: header(message, "event-id"),
    parent: header(message, "parent"),
  };
  if (ANSWER_KINDS.includes(codec.kind)) return { ...readAnswer(message), ...shared };
  if ("supersedes" in transport) {
    throw new Unreadable("only an answer to a tool call may supersede a run");
  }
  if (codec.kind === "regenerate") {
    required(message, "msg-regenerate");
    return { type: "regenerate", ...shared };
  }
  if (codec.kind !== "user-message") throw new Unreadable("it is of no known kind");
  if ((transport.role ?? "user") !== "user") {
    throw new Unreadable("a user's message must have the role 'user'");
  }
  return {
    type: "user-part",
    part: readPart(message),
    uiId: codec.messageId || shared.messageId,
    forkOf: header(message, "fork-of"),
    runId: header(message, "run-id"),
    ...shared,
  };
}

function readPart({ codec, data }: ChannelMessage): Part {
  const type = codec.partType ?? "";
  if (type.startsWith("data-")) return defined({ type, data, id: codec.id || undefined }) as Part;
  if (type === "text" && isText(data ?? "")) return { type, text: asText(data) };
  if (type === "file" && isText(data)) {
    const filename = codec.filename || undefined;
    return defined({ type, mediaType: codec.mediaType ?? "", url: data, filename });
  }
  throw new Unreadable("a part is text, a file's URL or data");
}

function readAnswer(message: ChannelMessage): Omit<Unstamped<Answer>, "messageId"> {
  const { kind, toolCallId, approved, reason } = message.codec;
  if (!toolCallId) throw new Unreadable("it has no toolCallId header");
  const data = asObject(message.data);
  const superseded = header(message, "supersedes");
  const copies = asObject(data.forkSeed).messages;
  const ids = Array.isArray(copies) ? copies.map((copy) => asObject(copy).codecMessageId) : [];
  const shared = {
    type: "answer",
    runId: superseded ?? required(message, "run-id"),
    callId: toolCallId,
    fork: Boolean(superseded),
    forkIds: ids.map(asText).filter(Boolean),
  } as const;
  if (kind === "tool-result") return { decision: "result", value: data.output ?? null, ...shared };
  if (kind === "tool-result-error") {
    return { decision: "error", value: asText(data.message), ...shared };
  }
  return { decision: approved === "true" ? "approved" : "denied", value: reason, ...shared };
}
