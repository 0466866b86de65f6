// What a suspended run waits for: a decision, or the result of a tool that runs in the browser.

import { useState } from "preact/hooks";

import { type Action, useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Problem } from "../widgets/Problem.tsx";
import { focusComposer } from "./Composer.tsx";

export function ApprovalForm({ toolCallId }: { toolCallId: string }) {
  const session = useCurrentSession();
  const action = useAction();
  const [reason, setReason] = useState("");
  const deny = () => session.deny(toolCallId, reason.trim() || undefined);
  return (
    <div class="tool-form">
      <input
        dir="auto"
        aria-label="Reason, if you deny"
        placeholder="Reason, if you deny"
        value={reason}
        onInput={(event) => setReason(event.currentTarget.value)}
      />
      <Choice label="Deny" action={action} call={deny} />
      <Choice label="Approve" primary action={action} call={() => session.approve(toolCallId)} />
      <Problem text={action.problem} />
    </div>
  );
}

export function ResultForm({ toolCallId }: { toolCallId: string }) {
  const session = useCurrentSession();
  const action = useAction();
  const [text, setText] = useState("");
  const fail = () =>
    session.answer(toolCallId, { error: text.trim() || "The user gave no result." });
  const answer = () => session.answer(toolCallId, { output: jsonOrText(text) });
  return (
    <div class="tool-form">
      <textarea
        dir="auto"
        rows={2}
        aria-label="Result, as JSON or text"
        placeholder="Result, as JSON or text"
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
      />
      <Choice label="Send as error" action={action} call={fail} />
      <Choice label="Send result" primary action={action} call={answer} />
      <Problem text={action.problem} />
    </div>
  );
}

interface ChoiceProps {
  label: string;
  primary?: boolean;
  action: Action;
  call: () => Promise<unknown>;
}

function Choice({ label, primary, action, call }: ChoiceProps) {
  function choose() {
    focusComposer();
    action.run(call);
  }

  return (
    <button
      type="button"
      class={primary ? "button primary" : "button"}
      disabled={action.pending}
      onClick={choose}
    >
      {label}
    </button>
  );
}

function jsonOrText(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
