// The conversations that this browser has seen. Each has its own key, so tabs cannot overwrite
// one another's. Their messages are on the channel.

import { useEffect, useState } from "preact/hooks";

const PREFIX = "stepwire/v1/conversation/";

interface Entry {
  readonly title: string;
  readonly addedAt: number;
}

/** Newest first, and kept in step with other tabs. */
export function useConversations(): (Entry & { name: string })[] {
  const [conversations, setConversations] = useState(list);
  useEffect(() => {
    const refresh = () => setConversations(list());
    addEventListener("storage", refresh);
    refresh();
    return () => removeEventListener("storage", refresh);
  }, []);
  return conversations;
}

/** Returns the title under which the conversation is listed. */
export function rememberConversation(
  name: string,
  title: string,
  { rename }: { rename: boolean },
): string {
  const known = read(name);
  if (known && !rename) return known.title;
  const entry: Entry = { title, addedAt: known?.addedAt ?? Date.now() };
  change(() => localStorage.setItem(PREFIX + name, JSON.stringify(entry)));
  return title;
}

export function forgetConversation(name: string): void {
  change(() => localStorage.removeItem(PREFIX + name));
}

function list() {
  return (ifAvailable(() => Object.keys(localStorage)) ?? [])
    .filter((key) => key.startsWith(PREFIX))
    .flatMap((key) => {
      const name = key.slice(PREFIX.length);
      const entry = read(name);
      return entry ? [{ ...entry, name }] : [];
    })
    .sort((a, b) => b.addedAt - a.addedAt);
}

function read(name: string): Entry | null | undefined {
  return ifAvailable(
    () => JSON.parse(localStorage.getItem(PREFIX + name) ?? "null") as Entry | null,
  );
}

function change(write: () => void): void {
  ifAvailable(write);
  dispatchEvent(new StorageEvent("storage")); // the browser tells only the other tabs
}

/** Storage can be blocked or full. The chat works without it. */
export function ifAvailable<T>(use: () => T): T | undefined {
  try {
    return use();
  } catch (error) {
    console.warn("The browser's storage is unavailable.", error);
    return undefined;
  }
}
