// What `useChat` runs, without React: the AI SDK's own chat class on the stock transport.
import { createChatTransport } from '@ably/ai-transport/vercel';
import {
  AbstractChat,
  lastAssistantMessageIsCompleteWithApprovalResponses as approvalsAnswered,
  lastAssistantMessageIsCompleteWithToolCalls as toolsAnswered,
} from 'ai';
import { StockSession } from './session.mjs';

class Chat extends AbstractChat {}

function observedState(messages, onChange) {
  const state = {
    status: 'ready',
    error: undefined,
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage(message) {
      this.messages = [...this.messages, structuredClone(message)];
    },
    popMessage() {
      this.messages = this.messages.slice(0, -1);
    },
    replaceMessage(index, message) {
      this.messages = this.messages.with(index, structuredClone(message));
    },
  };
  return new Proxy(state, {
    set(target, name, value) {
      onChange();
      return Reflect.set(target, name, value);
    },
  });
}

export class StockChat extends StockSession {
  toolCalls = [];

  async connect(options) {
    await super.connect(options);
    const conditions = { approvals: approvalsAnswered, tools: toolsAnswered };
    this.chat = new Chat({
      transport: createChatTransport(this.session, {
        api: `${options.gateway}/api/chat`,
        prepareSendMessagesRequest: () => ({ headers: options.headers }),
      }),
      state: observedState(structuredClone(super.state().messages), this.onChange),
      sendAutomaticallyWhen: (chat) => options.sendWhen.some((name) => conditions[name](chat)),
      onToolCall: ({ toolCall }) => void this.toolCalls.push(toolCall),
      onError: (error) => this.noteError(error),
    });
  }

  state() {
    const { messages = [], status } = this.chat ?? {};
    return { ...super.state(), chat: { messages, status, toolCalls: this.toolCalls } };
  }

  sendMessage(text, messageId) {
    return this.begin(() => this.chat.sendMessage({ text, messageId: messageId ?? undefined }));
  }

  regenerateMessage(messageId) {
    return this.begin(() => this.chat.regenerate({ messageId }));
  }

  stop() {
    return this.chat.stop();
  }

  addToolApprovalResponse(id, approved, reason) {
    return this.chat.addToolApprovalResponse({ id, approved, reason: reason ?? undefined });
  }

  addToolOutput(tool, toolCallId, output) {
    return this.chat.addToolOutput({ tool, toolCallId, output });
  }

  /** Start a request, and return once the chat's status shows it, not when it has finished. */
  async begin(request) {
    request().catch((error) => this.noteError(error));
    await new Promise(setImmediate);
  }
}
