import { useLayoutEffect, useRef, useState } from "preact/hooks";

import type { Right } from "../../src/index.ts";
import type { Config } from "../config.ts";
import { unfinished } from "../session/unsent.ts";
import { Icon } from "../widgets/Icon.tsx";
import { bookmarks } from "./bookmarks.ts";
import { Entry, type Listing } from "./Entry.tsx";
import { Inbox } from "./Inbox.tsx";
import { Removal } from "./Removal.tsx";
import type { Lists } from "./useLists.ts";

interface SidebarProps {
  config: Config;
  lists: Lists;
  current: string;
  /** The caller's rights in the open conversation, which stand for those in the others. */
  rights?: readonly Right[];
  onChoose: (name?: string) => void;
}

export function Sidebar({ config, lists, current, rights, onChoose }: SidebarProps) {
  const [removing, setRemoving] = useState<Listing>();
  const [removed, setRemoved] = useState<Listing>();
  const list = useRef<HTMLElement>(null);
  const may = (right: Right) => rights?.includes(right) ?? true;
  useLayoutEffect(() => {
    if (removed) list.current?.focus(); // the button that had the focus goes with its entry
  }, [removed]);

  function onRemoved() {
    if (removing?.info && removing.name === current) onChoose();
    setRemoved(removing);
    setRemoving(undefined);
    lists.refresh();
  }

  return (
    <>
      <p class="panel-title brand">
        <img src="icon.svg" alt="" width={24} height={24} />
        stepwire
      </p>
      <button type="button" class="button new" onClick={() => onChoose()}>
        <Icon name="add" /> New conversation
      </button>
      <Inbox lists={lists} onChoose={onChoose} />
      <nav ref={list} class="conversations" aria-label="Your conversations" tabIndex={-1}>
        {lists.problem && <p class="notice">This list could not be read. {lists.problem}</p>}
        <ul class="entries">
          {listingsOf(lists).map((listing) => (
            <Entry
              key={listing.name}
              listing={listing}
              isCurrent={listing.name === current}
              onChoose={onChoose}
              onRenamed={listing.info && may("send") ? lists.refresh : undefined}
              onRemove={!listing.info || may("delete") ? () => setRemoving(listing) : undefined}
            />
          ))}
        </ul>
        {lists.hasMore && (
          <button type="button" class="button more" onClick={lists.showMore}>
            Show more
          </button>
        )}
      </nav>
      {removing && (
        <Removal listing={removing} onRemoved={onRemoved} onClose={() => setRemoving(undefined)} />
      )}
      <dl class="model">
        <dt>{config.scripted ? "Scripted model" : "Model"}</dt>
        <dd>{config.model}</dd>
      </dl>
    </>
  );
}

/** A conversation with nothing but a draft is unknown to the server, and must be found again. */
function listingsOf({ sessions }: Lists): Listing[] {
  const drafts = unfinished();
  const marked = bookmarks();
  for (const { name } of [...sessions, ...marked]) drafts.delete(name);
  return [
    ...[...drafts].map(([name, { text, files }]) => ({
      name,
      title: text.trim().slice(0, 80) || (files[0]?.filename ?? "Untitled"),
    })),
    ...sessions.map((info) => ({ name: info.name, title: info.title || "Untitled", info })),
    ...marked.map(({ name, title }) => ({ name, title, isBookmark: true })),
  ];
}
