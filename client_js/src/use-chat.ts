/** The AI SDK's `useChat`, kept in step with a session. */

import { useChat, type UseChatHelpers } from "@ai-sdk/react";
import { type ChatInit, type ChatStatus, type ChatTransport, generateId, type UIMessage } from "ai";
import { useCallback, useEffect, useMemo, useState, useSyncExternalStore } from "react";

import { type ChatMessage, chatMessages, chatTransport } from "./ai-sdk.ts";
import { RETRY } from "./ai-sdk/requests.ts";
import { invalid } from "./errors.ts";
import type { Session, Snapshot } from "./types.ts";

export type SessionChatOptions<M extends UIMessage> = Pick<
  ChatInit<M>,
  "onToolCall" | "onFinish" | "onError" | "onData" | "generateId"
>;

export type SessionChat<M extends UIMessage> = Pick<
  UseChatHelpers<M>,
  | "status"
  | "error"
  | "clearError"
  | "sendMessage"
  | "regenerate"
  | "stop"
  | "addToolApprovalResponse"
  | "addToolOutput"
> & {
  messages: ChatMessage<M>[];
  /** Carries on from the finished steps of a failed or stopped run, or sends a message again. */
  retry: () => Promise<void>;
};

/**
 * `useChat` for a session. It shows what the session holds, whichever tab that came from, and
 * sends each decision and tool result at once. `useChat` alone keeps those until it next sends.
 */
export function useSessionChat<M extends UIMessage = UIMessage>(
  session: Session,
  options: SessionChatOptions<M> = {},
): SessionChat<M> {
  const subscribe = useCallback((notify: () => void) => session.subscribe(notify), [session]);
  const read = () => session.snapshot;
  const snapshot = useSyncExternalStore(subscribe, read, read);
  const messages = useMemo(() => chatMessages(snapshot) as ChatMessage<M>[], [snapshot]);
  const [id, transport, handedOver] = useMemo(
    () => [generateId(), withoutAbort(chatTransport<M>(session)), new Set<string>()] as const,
    [session],
  );
  const chat = useChat<M>({
    ...options,
    id,
    transport,
    onToolCall(call) {
      const name = `${session.snapshot.runs.at(-1)?.id} ${call.toolCall.toolCallId}`;
      if (handedOver.has(name)) return;
      handedOver.add(name);
      return options.onToolCall?.(call);
    },
  });
  const [failure, setFailure] = useState<Error>();
  const [hasAnswered, setAnswered] = useState(false);

  // The chat's own copy of the messages is what its requests and callbacks go by.
  const { setMessages, sendMessage, clearError: clearChatError } = chat;
  const isFollowing = chat.status === "submitted" || chat.status === "streaming";
  useEffect(() => {
    if (isFollowing) return;
    setMessages(messages);
    if (!hasAnswered) return;
    setAnswered(false);
    if (messages.at(-1)?.role === "assistant") void sendMessage(); // follows the rest of the run
  }, [isFollowing, hasAnswered, messages, setMessages, sendMessage]);

  const clearError = useCallback(() => {
    setFailure(undefined);
    clearChatError();
  }, [clearChatError]);

  // Any tab may have started the run that fails, or the one that leaves the failure behind.
  const { busy } = snapshot;
  const [failed, reason] = lastFailure(snapshot) ?? [];
  useEffect(() => {
    if (busy) clearError();
  }, [busy, clearError]);
  useEffect(() => {
    setFailure(reason === undefined ? undefined : new Error(reason));
  }, [session, failed, reason]);

  async function attempt(work: () => Promise<unknown>): Promise<void> {
    clearError();
    try {
      await work();
    } catch (error) {
      setFailure(error as Error);
      options.onError?.(error as Error);
    }
  }

  const answer = (give: () => Promise<unknown>) =>
    attempt(() => give().then(() => setAnswered(true)));

  const error = chat.error ?? failure;
  const working: ChatStatus = messages.at(-1)?.role === "assistant" ? "streaming" : "submitted";
  return {
    messages,
    status: busy || isFollowing ? working : error ? "error" : "ready",
    error,
    clearError,
    sendMessage,
    regenerate: chat.regenerate,
    retry: () => chat.regenerate({ metadata: RETRY }),
    stop: () => attempt(() => session.cancel()),
    addToolApprovalResponse: ({ id: approvalId, approved, reason }) =>
      answer(() => {
        const callId = callAskedBy(session.snapshot, approvalId);
        return approved ? session.approve(callId) : session.deny(callId, reason);
      }),
    addToolOutput: ({ toolCallId, state, output, errorText }) =>
      answer(() =>
        session.answer(toolCallId, state === "output-error" ? { error: errorText } : { output }),
      ),
  };
}

/** `useChat` aborts its request when it unmounts, and leaving a page must not stop the run. */
function withoutAbort<M extends UIMessage>(transport: ChatTransport<M>): ChatTransport<M> {
  return {
    ...transport,
    sendMessages: (request) => transport.sendMessages({ ...request, abortSignal: undefined }),
  };
}

/** What the conversation ends in, if that is a failure. */
function lastFailure({ messages, runs }: Snapshot): [id: string, reason: string] | undefined {
  const [message, run] = [messages.at(-1), runs.at(-1)];
  if (message?.error) return [message.key, message.error.message];
  const isUnanswered = message && !message.runId && run?.parent !== message.key;
  if (isUnanswered) return message.notTaken && [message.key, "The last message was not taken."];
  return run?.status === "error" ? [run.id, run.error ?? "The run failed."] : undefined;
}

function callAskedBy({ messages }: Snapshot, approvalId: string): string {
  for (const part of messages.flatMap(({ parts }) => parts)) {
    if ("toolCallId" in part && part.approval?.id === approvalId) return part.toolCallId;
  }
  throw invalid("That call was already decided, or is no longer waiting.");
}
