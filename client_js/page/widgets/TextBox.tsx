import type { Ref, TargetedKeyboardEvent } from "preact";

interface TextBoxProps {
  label: string;
  placeholder?: string;
  value: string;
  inputRef?: Ref<HTMLTextAreaElement>;
  onInput: (value: string) => void;
  onEnter: (event: KeyboardEvent) => void;
  onEscape?: () => void;
}

/** A text area that grows with its text. Enter submits and Shift+Enter breaks the line. */
export function TextBox({ label, placeholder, value, inputRef, ...on }: TextBoxProps) {
  function onKeyDown(event: TargetedKeyboardEvent<HTMLTextAreaElement>) {
    if (isComposing(event)) return;
    if (event.key === "Escape") on.onEscape?.();
    // A touch keyboard has no Shift+Enter.
    if (
      event.key !== "Enter" ||
      event.shiftKey ||
      matchMedia("(hover: none) and (pointer: coarse)").matches
    )
      return;
    event.preventDefault();
    on.onEnter(event);
  }

  return (
    <div class="text-box" data-value={value}>
      <textarea
        ref={inputRef}
        rows={1}
        dir="auto"
        aria-label={label}
        placeholder={placeholder}
        value={value}
        onInput={(event) => on.onInput(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
    </div>
  );
}

/** Whether an input method has the key. Safari ends the composition first, and leaves only 229. */
function isComposing(event: { isComposing: boolean; keyCode: number }): boolean {
  return event.isComposing || event.keyCode === 229;
}
