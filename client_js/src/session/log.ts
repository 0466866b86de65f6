/** The loaded part of a channel, and the fold of as much of it as can stand alone. */

import { Conversation, type Outcome } from "../fold/conversation.ts";
import { REFUSE } from "../fold/rules.ts";
import { decode } from "../wire/decode.ts";
import { type Event, isAgentEvent } from "../wire/events.ts";
import { AGENT_ID } from "../wire/identity.ts";
import { asText, type ChannelMessage } from "../wire/message.ts";
import type { Page } from "./link.ts";

export class Log {
  conversation = new Conversation();
  /** The serial at which the fold begins: "" for the channel's start, undefined before any. */
  foldedFrom?: string;
  /** The oldest message loaded. There is no gap after it. */
  oldest?: ChannelMessage;
  #lastPage?: Page;
  /** Each message at its latest version, as history would give it. */
  readonly #messages = new Map<string, ChannelMessage>();

  get hasOlder(): boolean {
    return Boolean(this.foldedFrom);
  }

  /** Whether a part of the conversation is in neither the ledger nor the channel, or may be. */
  get incomplete(): boolean {
    const { siblings, owners } = this.conversation.tree;
    const hasOrphan = [...siblings.keys()].some(({ parent }) => parent && !owners.has(parent));
    return this.#lastPage?.isDoubted ?? (hasOrphan && !this.hasOlder);
  }

  /** Folds a delivery that follows all of the earlier ones. */
  fold(message: ChannelMessage): Outcome {
    const outcome = this.conversation.fold(message);
    const isRefusedChange = outcome.verdict === REFUSE && this.#messages.has(message.serial);
    if (!message.isEphemeral && !isRefusedChange) this.#keep(message);
    return outcome;
  }

  /** Whether `event` builds on something from before the fold's start. */
  reachesBack(event: Event): boolean {
    const { tree, runs } = this.conversation;
    return this.hasOlder && needs(event).some((id) => id && !runs.has(id) && !tree.owners.has(id));
  }

  /** Keeps the page before `oldest`, for the next `refold`. */
  prepend(page: Page): void {
    for (const message of page.messages) this.#keep(message);
    this.oldest = page.messages[0] ?? this.oldest;
    this.#lastPage = page;
  }

  /**
   * Folds afresh from the oldest turn that can stand alone, and says whether there was one.
   * It must be no later than the present start or, with `older`, before it.
   */
  refold(older = false): boolean {
    const floor = this.oldest?.serial ?? "";
    const loaded = [...this.#messages.values()].sort((a, b) => (a.serial < b.serial ? -1 : 1));
    const messages = loaded.filter(({ serial }) => serial >= floor);
    const page = this.#lastPage;
    const start = page && (page.hasOlder ? firstWholeTurn(messages, page.beginsWhole) : "");
    if (start === undefined) return false;
    if (start && this.foldedFrom && (older ? start >= this.foldedFrom : start > this.foldedFrom))
      return false;

    const { selected } = this.conversation.tree;
    const conversation = new Conversation();
    for (const message of messages) if (message.serial >= start) conversation.fold(message);
    const { tree, runs } = conversation;
    tree.selected = selected.flatMap(({ id }) => runs.get(id) ?? tree.owners.get(id) ?? []);
    this.conversation = conversation;
    this.foldedFrom = start;
    return true;
  }

  #keep(message: ChannelMessage): void {
    const kept = this.#messages.get(message.serial);
    if (kept && message.version <= kept.version) return;
    if (message.action !== "append") {
      this.#messages.set(message.serial, message);
    } else if (kept) {
      const data = asText(kept.data) + asText(message.data);
      const { name, sender } = kept;
      this.#messages.set(message.serial, { ...message, action: "update", name, sender, data });
    }
  }
}

/**
 * The serial of the oldest question such that nothing after it builds on anything before it, but
 * for its own parent. A fold from there shows what a fold of the whole channel would.
 */
function firstWholeTurn(messages: ChannelMessage[], beginsWhole: boolean): string | undefined {
  const events = messages.flatMap((message) => decode(message) ?? []);
  const missing = new Set<string | undefined>();
  // Questions may share the parent of the first: they are its edits, or were sent along with it.
  const missingParents = new Set<string | undefined>();
  // Runs take turns, so once one has begun a step, no earlier one is still at work unseen.
  let hasStep = false;
  let start;
  for (const [index, event] of [...events.entries()].reverse()) {
    if (isForged(event)) continue;
    for (const id of provides(event)) {
      missing.delete(id);
      missingParents.delete(id);
    }
    const [parent, ...others] = needs(event);
    if (parent) (event.type === "user-part" ? missingParents : missing).add(parent);
    for (const id of others) if (id) missing.add(id);
    hasStep ||= event.type === "step-start";
    if (hasStep && event.type === "user-part" && !event.runId) {
      const before = events[index - 1];
      const continues = before?.type === "user-part" && before.messageId === event.messageId;
      const standsAlone = missing.size + missingParents.size === (event.parent ? 1 : 0);
      if (standsAlone && (before ? !continues : beginsWhole)) start = event.serial;
    }
  }
  return start;
}

function isForged(event: Event): boolean {
  return isAgentEvent(event) && event.sender !== AGENT_ID;
}

/** The runs and messages that `event` builds on, its parent first. */
function needs(event: Event): (string | undefined)[] {
  if (isForged(event)) return [];
  if (event.type === "user-part") return [event.parent, event.forkOf, event.runId];
  if (event.type === "run-start") return [event.parent];
  return isAgentEvent(event) || event.type === "answer" ? [event.runId] : [];
}

function provides(event: Event): string[] {
  if (event.type === "run-start") return [event.runId];
  if (event.type === "answer") return event.fork ? [event.messageId, ...event.forkIds] : [];
  return event.type === "output" || event.type === "user-part" ? [event.messageId] : [];
}
