import { type DynamicToolUIPart, getToolName, isToolUIPart, type ToolUIPart } from "ai";
import { StrictMode, useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { formatInput, isReference, load, type Session } from "stepwire";
import { useSession } from "stepwire/react";
import { useSessionChat } from "stepwire/use-chat";

/** The gateway's URL, which serve.js fills in. */
declare const GATEWAY: string;

function Chat({ name }: { name: string }) {
  const { session, ...snapshot } = useSession({ gateway: GATEWAY, session: name });
  const { messages, runs, busy, connection } = snapshot;
  const chat = useSessionChat(session, {
    onToolCall({ toolCall: { toolName: tool, toolCallId } }) {
      if (tool === "browser_time_zone") {
        const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
        void chat.addToolOutput({ tool, toolCallId, output });
      } else {
        const errorText = "This page does not have that tool.";
        void chat.addToolOutput({ tool, toolCallId, state: "output-error", errorText });
      }
    },
  });

  const send = (form: FormData) => void chat.sendMessage({ text: String(form.get("text")) });
  const decide = (id: string, approved: boolean) =>
    void chat.addToolApprovalResponse({ id, approved });
  const canStop = busy || runs.some((run) => run.status === "suspended");
  const [last, ending] = [messages.at(-1), runs.at(-1)?.status];
  const canRetry =
    !busy && (last?.error || last?.notTaken || ending === "error" || ending === "cancelled");

  return (
    <main>
      <p role="status">{connection}</p>
      {chat.messages.map((message) => (
        <article key={message.id} aria-label={message.role}>
          {message.parts.map((part, index) => {
            if (part.type === "text") return <p key={index}>{part.text}</p>;
            if (!isToolUIPart(part)) return null;
            return <Call key={index} session={session} part={part} decide={decide} />;
          })}
          {message.notTaken && <small>Not taken ({message.notTaken})</small>}
        </article>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      {canRetry && <button onClick={() => void chat.retry()}>Try again</button>}
      <form action={send}>
        <input name="text" aria-label="Message" autoComplete="off" required />
        <button disabled={busy}>Send</button>
        <button type="button" disabled={!canStop} onClick={() => void chat.stop()}>
          Stop
        </button>
      </form>
    </main>
  );
}

interface CallProps {
  session: Session;
  part: ToolUIPart | DynamicToolUIPart;
  decide: (id: string, approved: boolean) => void;
}

function Call({ session, part, decide }: CallProps) {
  const input = useWholeInput(session, part.input);
  return (
    <div role="group" aria-label={getToolName(part)}>
      <code>{`${getToolName(part)}: ${part.state}`}</code>
      {part.state === "approval-requested" && (
        <>
          <pre>{input ?? "Loading the arguments"}</pre>
          <button disabled={!input} onClick={() => decide(part.approval.id, true)}>
            Approve
          </button>
          <button onClick={() => decide(part.approval.id, false)}>Deny</button>
        </>
      )}
    </div>
  );
}

/** A large input is only a reference in its part, so there is no text until it is loaded. */
function useWholeInput(session: Session, input: unknown): string | undefined {
  const [loaded, setLoaded] = useState<{ input: unknown; text: string }>();
  useEffect(() => {
    if (!isReference(input)) return;
    load(session, input).then(
      (whole) => setLoaded({ input, text: formatInput(whole) }),
      console.error,
    );
  }, [session, input]);
  if (!isReference(input)) return formatInput(input);
  return loaded?.input === input ? loaded.text : undefined;
}

createRoot(document.querySelector("#root")!).render(
  <StrictMode>
    <Chat name={new URLSearchParams(location.search).get("session") ?? "example"} />
  </StrictMode>,
);
