// Conversations that only this browser lists: those of version 0.1.0's list that the server's
// lacks, because someone else began them or they are in another server's database.

import { Kept } from "../session/kept.ts";

interface Bookmark {
  readonly title: string;
  /** In Unix milliseconds. */
  readonly addedAt: number;
}

export function bookmarkOf(name: string): Kept<Bookmark> {
  return new Kept(name, "bookmark");
}

/** Newest first. */
export function bookmarks(): (Bookmark & { name: string })[] {
  return Kept.all()
    .filter(({ item }) => item === "bookmark")
    .map((kept) => ({ ...(kept.get() as Bookmark), name: kept.conversation }))
    .sort((a, b) => b.addedAt - a.addedAt);
}

/** Drops those that the server lists. Their titles would outlast a deletion on another device. */
export function dropBookmarks(listed: readonly { name: string }[]): void {
  for (const { name } of listed) if (bookmarkOf(name).get()) bookmarkOf(name).set(undefined);
}
