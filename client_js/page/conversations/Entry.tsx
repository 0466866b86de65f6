import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { renameSession, type SessionInfo } from "../../src/index.ts";
import { SERVER } from "../session/network.ts";
import { useAction } from "../session/useAction.ts";
import { IconButton } from "../widgets/Icon.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { Link } from "./Link.tsx";
import { When } from "./When.tsx";

const STATUSES = { active: "Working", suspended: "Waiting", error: "Failed" };
const MAX_TITLE_LENGTH = 200;

/** A conversation in the list. One with no `info` is a draft or a bookmark in this browser. */
export interface Listing {
  readonly name: string;
  readonly title: string;
  readonly info?: SessionInfo;
  readonly isBookmark?: boolean;
}

interface EntryProps {
  listing: Listing;
  isCurrent: boolean;
  onChoose: (name: string) => void;
  /** Each is absent if the caller may not do that. */
  onRenamed?: () => void;
  onRemove?: () => void;
}

export function Entry({ listing, isCurrent, onChoose, onRenamed, onRemove }: EntryProps) {
  const { name, title, info, isBookmark } = listing;
  const removal = isBookmark ? `Remove “${title}” from this list` : `Delete “${title}”`;
  const [isRenaming, setRenaming] = useState(false);
  const item = useRef<HTMLLIElement>(null);

  function close() {
    const hadFocus = item.current?.contains(document.activeElement);
    setRenaming(false);
    if (hadFocus) requestAnimationFrame(() => item.current?.querySelector("a")?.focus());
    onRenamed?.();
  }

  return (
    <li ref={item}>
      {isRenaming ? (
        <Renaming name={name} title={title} onClose={close} />
      ) : (
        <>
          <Link {...{ name, isCurrent, onChoose }}>
            <bdi class="entry-title">{title}</bdi>
            <span class="entry-facts">
              {info && <When at={info.updatedAt} />}
              {!info && (isBookmark ? "Listed in this browser" : "Not sent")}
              {info && info.status !== "idle" && (
                <span class={`status ${info.status}`}>{STATUSES[info.status]}</span>
              )}
            </span>
          </Link>
          {onRenamed && (
            <IconButton icon="edit" label={`Rename “${title}”`} onClick={() => setRenaming(true)} />
          )}
          {onRemove && <IconButton icon="trash" label={removal} onClick={onRemove} />}
        </>
      )}
    </li>
  );
}

function Renaming({ name, title, onClose }: { name: string; title: string; onClose: () => void }) {
  const action = useAction();
  const input = useRef<HTMLInputElement>(null);
  const isOver = useRef(false);
  const [text, setText] = useState(title);
  useLayoutEffect(() => {
    input.current?.focus();
    input.current?.select();
  }, []);

  function close() {
    isOver.current = true; // the box loses the focus as it goes, which would save it
    onClose();
  }

  function save(event: Event) {
    event.preventDefault();
    if (isOver.current || action.pending) return;
    if (!text.trim() || text === title) close();
    else action.run(() => renameSession({ ...SERVER, session: name }, text).then(close));
  }

  function onKeyDown(event: KeyboardEvent) {
    if (event.key !== "Escape") return;
    event.preventDefault(); // or the drawer around it would close too
    close();
  }

  return (
    <form class="renaming" onSubmit={save}>
      <input
        ref={input}
        dir="auto"
        aria-label="Title"
        maxLength={MAX_TITLE_LENGTH}
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
        onBlur={save}
      />
      <Problem text={action.problem} />
    </form>
  );
}
