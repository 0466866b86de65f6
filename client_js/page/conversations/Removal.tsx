import { deleteSession } from "../../src/index.ts";
import { SERVER } from "../session/network.ts";
import { forgetConversation } from "../session/unsent.ts";
import { useAction } from "../session/useAction.ts";
import { Dialog } from "../widgets/Dialog.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { bookmarkOf } from "./bookmarks.ts";
import type { Listing } from "./Entry.tsx";

interface RemovalProps {
  listing: Listing;
  onRemoved: () => void;
  onClose: () => void;
}

const WORDS = {
  conversation: {
    question: "Delete this conversation?",
    effect: "will be erased for everyone, with its files. This cannot be undone.",
    verb: "Delete",
  },
  draft: {
    question: "Delete this draft?",
    effect: "will be erased. This cannot be undone.",
    verb: "Delete",
  },
  bookmark: {
    question: "Remove this from the list?",
    effect: "will stay on its server, and open only from its address.",
    verb: "Remove",
  },
};

/** Asks before it deletes a conversation, a draft or a bookmark. */
export function Removal({ listing, onRemoved, onClose }: RemovalProps) {
  const { name, title, info, isBookmark } = listing;
  const action = useAction();
  const local = isBookmark ? WORDS.bookmark : WORDS.draft;
  const { question, effect, verb } = info ? WORDS.conversation : local;

  function remove(event: MouseEvent) {
    // This button may have appeared under the second half of a double click.
    if (event.detail > 1 || action.pending) return;
    action.run(async () => {
      if (info) await deleteSession({ ...SERVER, session: name });
      if (isBookmark) bookmarkOf(name).set(undefined);
      else forgetConversation(name);
      onRemoved();
    });
  }

  return (
    <Dialog label={question} look="confirmation" onClose={onClose}>
      <h2>{question}</h2>
      <p>
        “<bdi>{title}</bdi>” {effect}
      </p>
      <Problem text={action.problem} />
      <div class="choices">
        <button type="button" class="button" onClick={onClose}>
          Cancel
        </button>
        <button type="button" class="button danger" aria-disabled={action.pending} onClick={remove}>
          {verb}
        </button>
      </div>
    </Dialog>
  );
}
