// Words that no agent has yet: drafts, and messages on their way. The tab's storage keeps them
// through a reload.

import type { Session } from "../../src/index.ts";
import { ifAvailable } from "../conversations/store.ts";
import { textOf } from "./parts.ts";

const DRAFT = "stepwire/v1/draft/";
const UNSENT = "stepwire/v1/unsent/";

interface Unsent {
  readonly name: string;
  readonly text: string;
  readonly hasFailed: boolean;
  readonly savedAt: number;
}

/** The keys of the messages that an open session still shows or sends. */
const held = new Set<string>();

export function savedDraft(name: string): string {
  return ifAvailable(() => sessionStorage.getItem(DRAFT + name)) ?? "";
}

export function saveDraft(name: string, text: string): void {
  store(DRAFT + name, text);
}

/** Stores each of a session's messages for as long as it is being sent, or has failed. */
export function saveUnsent(session: Session, name: string): void {
  const saved = new Map<string, Unsent>();
  session.subscribe(({ messages, connection }) => {
    const unsent = messages.filter(({ delivery, notTaken }) => delivery !== "sent" && !notTaken);
    for (const message of unsent) {
      const hasFailed = message.delivery === "failed";
      const old = saved.get(message.key);
      if (old?.hasFailed === hasFailed) continue;
      const entry = { name, text: textOf(message), hasFailed, savedAt: old?.savedAt ?? Date.now() };
      saved.set(message.key, entry);
      held.add(message.key);
      store(UNSENT + message.key, JSON.stringify(entry));
    }
    for (const key of saved.keys()) {
      const isSettled = !unsent.some((message) => message.key === key);
      if (isSettled || connection === "closed") held.delete(key);
      if (isSettled && saved.delete(key)) store(UNSENT + key, "");
    }
  });
}

/** Takes the text of the messages that an earlier session left undelivered. `session` is ready. */
export function takeUnsent({ snapshot: { messages, runs } }: Session, name: string): string {
  const left: Unsent[] = [];
  for (const [item, json] of ifAvailable(() => Object.entries<string>(sessionStorage)) ?? []) {
    const key = item.slice(UNSENT.length);
    if (!item.startsWith(UNSENT) || held.has(key)) continue;
    const entry = JSON.parse(json) as Unsent;
    if (entry.name !== name) continue;
    store(item, "");
    const hasArrived = entry.hasFailed
      ? runs.some((run) => run.parent === key)
      : messages.some((message) => message.key === key);
    if (!hasArrived) left.push(entry);
  }
  return left
    .sort((a, b) => a.savedAt - b.savedAt)
    .map(({ text }) => text)
    .join("\n");
}

function store(item: string, value: string): void {
  ifAvailable(() =>
    value ? sessionStorage.setItem(item, value) : sessionStorage.removeItem(item),
  );
}
