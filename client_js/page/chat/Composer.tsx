import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

import { StepwireError } from "../../src/index.ts";
import { savedDraft, saveDraft, takeUnsent } from "../session/unsent.ts";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Icon, IconButton } from "../widgets/Icon.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { TextBox } from "../widgets/TextBox.tsx";

interface Draft {
  readonly text: string;
  readonly files: readonly File[];
}

const EMPTY: Draft = { text: "", files: [] };

/** What was typed in each conversation, kept while the user looks at another. */
const drafts = new Map<string, Draft>();

/** Where focus goes when the control that had it disappears. On a phone it would raise the keyboard. */
export function focusComposer(): void {
  if (matchMedia("(pointer: coarse)").matches) return;
  document.querySelector<HTMLElement>(".composer textarea")?.focus();
}

interface ComposerProps {
  name: string;
  canStop: boolean;
  isReplying: boolean;
  takesSteers: boolean;
  onSend: () => void;
}

export function Composer({ name, canStop, isReplying, takesSteers, onSend }: ComposerProps) {
  const canSteer = isReplying && takesSteers;
  const session = useCurrentSession();
  const action = useAction();
  const picker = useRef<HTMLInputElement>(null);
  const [draft, setDraft] = useState(
    () => drafts.get(name) ?? { ...EMPTY, text: savedDraft(name) },
  );
  const [isRestored, setRestored] = useState(false);
  const isBlank = !draft.text.trim() && draft.files.length === 0;
  useLayoutEffect(() => {
    drafts.set(name, draft);
    saveDraft(name, draft.text);
  }, [name, draft]);
  useEffect(() => {
    let isMounted = true;
    function restore() {
      const text = isMounted && takeUnsent(session, name);
      if (!text) return;
      setDraft((since) => merged({ text, files: [] }, since));
      setRestored(true);
    }
    session.ready.then(restore, () => undefined); // the chat shows why the connection failed
    return () => void (isMounted = false);
  }, [session, name]);
  useEffect(focusComposer, []);

  function submit(how: "send" | "steer") {
    if (isBlank) return;
    setDraft(EMPTY);
    setRestored(false);
    focusComposer();
    onSend();
    action.run(async () => {
      try {
        await session[how]({ text: draft.text.trim() && draft.text, files: draft.files });
      } catch (error) {
        // Any other failure shows on the message itself, unless it came before that was shown.
        const { messages } = session.snapshot;
        const isShown = draft.files.length === 0 || messages.some((each) => each.error === error);
        if (error instanceof StepwireError && error.kind !== "invalid" && isShown) return;
        setDraft((since) => merged(draft, since));
        throw error;
      }
    });
  }

  function stop() {
    focusComposer();
    action.run(() => session.cancel());
  }

  function attach(event: Event, chosen: FileList | null | undefined) {
    const files = [...(chosen ?? [])];
    if (files.length === 0) return;
    event.preventDefault();
    setDraft((current) => merged(current, { text: "", files }));
  }

  function onPaste(event: ClipboardEvent) {
    // Office programs put a picture of the text beside the text.
    if (!event.clipboardData?.types.includes("text/rtf")) attach(event, event.clipboardData?.files);
  }

  return (
    <>
      <Problem text={action.problem} />
      {isRestored && !isBlank && (
        <p class="notice">This was not delivered. Attach any files again before you send it.</p>
      )}
      <div
        class="composer"
        onPaste={onPaste}
        onDrop={(event) => attach(event, event.dataTransfer?.files)}
        onDragOver={(event) => event.preventDefault()}
      >
        {draft.files.length > 0 && (
          <ul class="files" aria-label="Attachments">
            {draft.files.map((file) => (
              <li class="file" key={file}>
                <Icon name="file" />
                <bdi>{file.name}</bdi>
                <IconButton
                  icon="close"
                  label={`Remove ${file.name}`}
                  onClick={() => {
                    setDraft({ ...draft, files: draft.files.filter((other) => other !== file) });
                    focusComposer();
                  }}
                />
              </li>
            ))}
          </ul>
        )}
        <TextBox
          label="Message"
          placeholder={canSteer ? "Steer this reply, or queue a message" : "Send a message"}
          value={draft.text}
          onInput={(text) => setDraft({ ...draft, text })}
          onEnter={(event) => submit(event.altKey && canSteer ? "steer" : "send")}
        />
        <div class="composer-bar">
          <IconButton icon="attach" label="Attach files" onClick={() => picker.current?.click()} />
          <input
            ref={picker}
            type="file"
            multiple
            hidden
            onChange={(event) => {
              attach(event, event.currentTarget.files);
              event.currentTarget.value = "";
            }}
          />
          {/* Ahead of Stop, which would otherwise slide under the second half of a double click. */}
          {canSteer && !isBlank && (
            <button
              key="steer"
              type="button"
              class="button"
              title="Add this to the reply in progress (Alt+Enter)"
              onClick={() => submit("steer")}
            >
              <Icon name="steer" /> Steer
            </button>
          )}
          {canStop && (
            <button key="stop" type="button" class="button" onClick={stop}>
              <Icon name="stop" /> Stop
            </button>
          )}
          <button
            key="send"
            type="button"
            class="button primary"
            title={isReplying ? "Answer this after the reply in progress (Enter)" : "Send (Enter)"}
            disabled={isBlank}
            onClick={() => submit("send")}
          >
            <Icon name="send" /> {isReplying ? "Queue" : "Send"}
          </button>
        </div>
      </div>
    </>
  );
}

function merged(first: Draft, second: Draft): Draft {
  return {
    text: [first.text, second.text].filter(Boolean).join("\n"),
    files: [...first.files, ...second.files],
  };
}
