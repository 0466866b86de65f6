// What the browser keeps of each conversation, through reloads and for all of its tabs.

import { useSyncExternalStore } from "preact/compat";

const PREFIX = "stepwire/v2/";
/** Version 0.1.0 kept one thing, under this and the conversation's name: what is now a bookmark. */
const PREFIX_1 = "stepwire/v1/conversation/";

/** By storage key. Where storage is blocked or full, this is the only copy. */
const values = new Map<string, unknown>();
const listeners = new Set<() => void>();

for (const key of ifAvailable(() => Object.keys(localStorage)) ?? []) {
  if (key.startsWith(PREFIX_1)) migrate(key);
  else load(key);
}
addEventListener("storage", ({ key }) => load(key ?? ""));

/** One thing that a conversation keeps, as JSON. */
export class Kept<T> {
  readonly #key: string;

  constructor(
    readonly conversation: string,
    readonly item: string,
  ) {
    this.#key = keyOf(conversation, item);
  }

  /** All that is kept, of any conversation. */
  static all(): Kept<unknown>[] {
    return [...values.keys()].map((key) => {
      const [conversation = "", ...item] = key.slice(PREFIX.length).split("/");
      return new Kept(decodeURIComponent(conversation), item.join("/"));
    });
  }

  get(): T | undefined {
    return values.get(this.#key) as T | undefined;
  }

  set(value: T | undefined): void {
    ifAvailable(() => {
      if (value === undefined) localStorage.removeItem(this.#key);
      else localStorage.setItem(this.#key, JSON.stringify(value));
    });
    remember(this.#key, value);
  }
}

/** The present value. The component renders again when any tab changes it. */
export function useKept<T>(kept: Kept<T>): T | undefined {
  return useSyncExternalStore(subscribe, () => kept.get());
}

/** The values of those that are still kept. The component renders again when one goes. */
export function useKeptEach<T>(each: readonly Kept<T>[]): T[] {
  const read = () => each.flatMap((kept) => kept.get() ?? []);
  useSyncExternalStore(subscribe, () => read().length);
  return read();
}

function subscribe(listener: () => void): () => void {
  listeners.add(listener);
  return () => void listeners.delete(listener);
}

function keyOf(conversation: string, item: string): string {
  return `${PREFIX}${encodeURIComponent(conversation)}/${item}`;
}

function migrate(oldKey: string): void {
  const key = keyOf(oldKey.slice(PREFIX_1.length), "bookmark");
  ifAvailable(() => {
    const text = localStorage.getItem(oldKey);
    if (text === null) return; // another tab has moved it
    localStorage.setItem(key, text);
    localStorage.removeItem(oldKey);
  });
  load(key);
}

function load(key: string): void {
  if (!key.startsWith(PREFIX)) return;
  const value = ifAvailable((): unknown => JSON.parse(localStorage.getItem(key) ?? "null"));
  remember(key, value ?? undefined);
}

function remember(key: string, value: unknown): void {
  if (value === undefined) values.delete(key);
  else values.set(key, value);
  for (const listener of listeners) listener();
}

function ifAvailable<T>(use: () => T): T | undefined {
  try {
    return use();
  } catch (error) {
    console.warn("The browser's storage is unavailable.", error);
    return undefined;
  }
}
