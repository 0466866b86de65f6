// What a suspended run waits for: a decision, or the result of a tool that runs in the browser.

import { useState } from "preact/hooks";

import { parseExact } from "../../src/json.ts";
import { type Action, useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Problem } from "../widgets/Problem.tsx";
import { focusComposer } from "./Composer.tsx";

interface FormProps {
  toolCallId: string;
  /** Whether the card shows all of the call's input. Until then it can only be turned down. */
  isWhole: boolean;
}

export function ApprovalForm({ toolCallId, isWhole }: FormProps) {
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
      <Choice
        label="Approve"
        primary
        disabled={!isWhole}
        action={action}
        call={() => session.approve(toolCallId)}
      />
      <Problem text={action.problem} />
    </div>
  );
}

export function ResultForm({ toolCallId, isWhole }: FormProps) {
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
      <Choice label="Send result" primary disabled={!isWhole} action={action} call={answer} />
      <Problem text={action.problem} />
    </div>
  );
}

interface ChoiceProps {
  label: string;
  primary?: boolean;
  disabled?: boolean;
  action: Action;
  call: () => Promise<unknown>;
}

function Choice({ label, primary, disabled, action, call }: ChoiceProps) {
  function choose() {
    focusComposer();
    action.run(call);
  }

  return (
    <button
      type="button"
      class={primary ? "button primary" : "button"}
      disabled={disabled || action.pending}
      onClick={choose}
    >
      {label}
    </button>
  );
}

function jsonOrText(text: string): unknown {
  const value = parseExact(text);
  return value === undefined ? text : value;
}
