import { useChat } from "@ai-sdk/react";
import { isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { StrictMode, useEffect, useMemo } from "react";
import { createRoot } from "react-dom/client";
import { chatMessages, chatTransport } from "stepwire/ai-sdk";
import { useSession } from "stepwire/react";

/** The gateway's URL, which serve.js fills in. */
declare const GATEWAY: string;

function Chat({ name }: { name: string }) {
  const { session, messages, busy, connection } = useSession({ gateway: GATEWAY, session: name });
  const transport = useMemo(() => chatTransport(session), [session]);
  const chat = useChat({
    id: name,
    transport,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });

  // `useChat` hears only the replies that it asked for. History and other tabs' turns come here.
  const { setMessages } = chat;
  const isStreaming = chat.status === "submitted" || chat.status === "streaming";
  useEffect(() => {
    if (!isStreaming) setMessages(chatMessages(session.snapshot));
  }, [isStreaming, messages, session, setMessages]);

  const send = (form: FormData) => void chat.sendMessage({ text: String(form.get("text")) });
  const stop = () => void (isStreaming ? chat.stop() : session.cancel());
  const decide = (id: string, approved: boolean) =>
    void chat.addToolApprovalResponse({ id, approved });

  return (
    <main>
      <p role="status">{connection}</p>
      {chat.messages.map((message) => (
        <article key={message.id} aria-label={message.role}>
          {message.parts.map((part, index) => {
            if (part.type === "text") return <p key={index}>{part.text}</p>;
            if (!isToolUIPart(part)) return null;
            return (
              <p key={index}>
                <code>{`${part.type}: ${part.state}`}</code>
                {part.state === "approval-requested" && (
                  <>
                    <button onClick={() => decide(part.approval.id, true)}>Approve</button>
                    <button onClick={() => decide(part.approval.id, false)}>Deny</button>
                  </>
                )}
              </p>
            );
          })}
        </article>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <form action={send}>
        <input name="text" aria-label="Message" autoComplete="off" required />
        <button disabled={isStreaming}>Send</button>
        <button type="button" disabled={!busy} onClick={stop}>
          Stop
        </button>
      </form>
    </main>
  );
}

createRoot(document.querySelector("#root")!).render(
  <StrictMode>
    <Chat name={new URLSearchParams(location.search).get("session") ?? "example"} />
  </StrictMode>,
);
