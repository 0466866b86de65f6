/** A session's past: from the channel as far back as that goes, and then from the ledger. */

import type { SavedTurns } from "../wire/foreign.ts";
import { AGENT_ID } from "../wire/identity.ts";
import { type ChannelMessage, fromAbly } from "../wire/message.ts";
import type { Gateway } from "./gateway.ts";
import type { Link, Page } from "./link.ts";
import { asFailure } from "./retry.ts";

/** Whether `message` voids all that came before it. */
export function isErasure({ name, sender }: ChannelMessage): boolean {
  return name === "stepwire-erased" && sender === AGENT_ID;
}

export async function pageBefore(
  link: Link,
  gateway: Gateway,
  before?: ChannelMessage,
): Promise<Page> {
  const page = await link.pageBefore(before);
  const { messages } = page;
  const erasure = messages.findLastIndex(isErasure);
  if (erasure >= 0) return { ...page, messages: messages.slice(erasure + 1), hasOlder: false };
  if (page.hasOlder) return page;
  const oldest = messages[0] ?? before;
  try {
    const route = gateway.inSession("history", { before: oldest?.serial ?? "" });
    const { messages: saved, hasOlder } = await gateway.ask<SavedTurns>(route);
    return { messages: [...saved.map(fromAbly), ...messages], hasOlder, beginsWhole: true };
  } catch (error) {
    // An application's own gateway need not have the route.
    if (asFailure(error).kind === "invalid") return page;
    // During the ledger's outage, a channel that begins at the beginning will do.
    if (oldest?.transport.parent ?? oldest?.transport["run-id"]) throw error;
    return oldest ? page : { ...page, isDoubted: true };
  }
}
