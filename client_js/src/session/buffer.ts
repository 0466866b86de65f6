/** The loaded part of a channel, and the fold of as much of it as can stand alone. */

import { Conversation, type Update } from "../fold/conversation.ts";
import { COUNT } from "../fold/rules.ts";
import { decode } from "../wire/decode.ts";
import { type Event, isAgentEvent } from "../wire/events.ts";
import { AGENT_ID } from "../wire/identity.ts";
import type { ChannelMessage } from "../wire/message.ts";
import { type Arrival, Deliveries } from "./deliveries.ts";
import type { Page } from "./link.ts";
import { isLostEnding, lostEnding } from "./losses.ts";

export class FoldBuffer {
  conversation = new Conversation();
  /** The serial at which the fold begins: "" for the channel's start, undefined before any. */
  foldedFrom?: string;
  /** The oldest message loaded. There is no gap after it. */
  oldest?: ChannelMessage;
  /** The newest delivery that is stored: the first to go if the channel loses its tail. */
  newest?: ChannelMessage;
  #lastPage?: Page;
  readonly #deliveries = new Deliveries();
  #hasGap = false;
  #hasLostRun = false;
  /** The starts and ends that stand in for each run that was seen here, and then lost. */
  #standIns = new Map<string, ChannelMessage[]>();

  /** Up to `savedThrough`, its pages come from the ledger alone. */
  constructor(readonly savedThrough = "") {}

  get hasOlder(): boolean {
    return Boolean(this.foldedFrom);
  }

  /** Whether a part of the conversation is in neither the ledger nor the channel, or may be. */
  get incomplete(): boolean {
    const { siblings, owners } = this.conversation.tree;
    const hasOrphan = [...siblings.keys()].some(({ parent }) => parent && !owners.has(parent));
    if (this.#hasGap || this.#hasLostRun) return true;
    return this.#lastPage?.lacksLedger ?? (hasOrphan && !this.hasOlder);
  }

  /** Folds a delivery. Gives nothing if it came late, so that everything was folded afresh. */
  apply(message: ChannelMessage): Update | undefined {
    // It changes nothing, so its place does not matter.
    if (message.isEphemeral) return this.conversation.apply({ ...message, serial: "" });
    const { serial, version } = message;
    const { streams, lastSerial } = this.conversation;
    const isChange = this.#deliveries.has(serial);
    const arrival = this.#keep(message);
    if (arrival === "known" || serial < (this.foldedFrom ?? "")) return {};
    const isLate = isChange ? !streams.has(serial) && version < lastSerial : serial < lastSerial;
    if (!isLate && arrival === "in order") return this.#fold(message);
    this.#foldFrom(this.foldedFrom ?? "");
    return undefined;
  }

  /** Whether it has this version of a message or a later one, or the erasure of it. */
  holds({ serial, version }: Pick<ChannelMessage, "serial" | "version">): boolean {
    return this.#deliveries.has(serial, version);
  }

  /** Drops all that came before an erasure. */
  erase(serial: string): void {
    if (serial <= this.#deliveries.erasedAt) return;
    this.#deliveries.erase(serial);
    this.#hasGap = false;
    this.#standIns.clear();
    this.#lastPage = { messages: [], hasOlder: false, beginsWhole: true };
    this.oldest = this.newest = undefined;
    this.#foldFrom("");
  }

  /**
   * Takes over from a log whose tail is lost, and shows the runs that are wholly gone as failed.
   * A run that the channel still has is left for a worker or a gateway to end.
   */
  takeOver(lost: FoldBuffer): void {
    const start = this.foldedFrom ?? "";
    this.#hasGap = true;
    for (const run of lost.conversation.runs.values()) {
      if (run.first.serial >= start) this.#standIns.set(run.id, lostEnding(run));
    }
    this.#foldFrom(start);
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
    if (page.erasedAt) this.#deliveries.erase(page.erasedAt);
  }

  /**
   * Folds afresh from the oldest turn that can stand alone, and says whether there was one.
   * It must be no later than the present start or, with `older`, before it.
   */
  refold(older = false): boolean {
    const floor = this.oldest?.serial ?? "";
    const messages = this.#deliveries.inOrder(floor);
    const page = this.#lastPage;
    const start = page && (page.hasOlder ? firstWholeTurn(messages, page.beginsWhole) : "");
    if (start === undefined) return false;
    if (start && this.foldedFrom && (older ? start >= this.foldedFrom : start > this.foldedFrom))
      return false;
    this.#foldFrom(start);
    return true;
  }

  #foldFrom(start: string): void {
    const { selected } = this.conversation.tree;
    const { tree, runs } = (this.conversation = new Conversation());
    this.#hasLostRun = false;
    for (const message of this.#deliveries.inOrder(start)) this.#fold(message);
    for (const [runId, messages] of this.#standIns) {
      for (const message of runs.has(runId) ? [] : messages) {
        // Next, and before any real one.
        this.#fold({ ...message, serial: `${this.conversation.lastSerial}!` });
      }
    }
    tree.selected = selected.flatMap(({ id }) => runs.get(id) ?? tree.owners.get(id) ?? []);
    this.foldedFrom = start;
  }

  #fold(message: ChannelMessage): Update {
    const update = this.conversation.apply(message);
    this.#hasLostRun ||= update.verdict === COUNT && isLostEnding(message);
    return update;
  }

  #keep(message: ChannelMessage): Arrival {
    const arrival = this.#deliveries.add(message);
    if (arrival !== "known" && message.version > (this.newest?.version ?? ""))
      this.newest = message;
    return arrival;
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
  if (event.type === "run-start") return [event.parent, event.retries];
  if (event.type === "regenerate") return [undefined, event.retries];
  return isAgentEvent(event) || event.type === "answer" ? [event.runId] : [];
}

function provides(event: Event): string[] {
  if (event.type === "run-start") return [event.runId];
  if (event.type === "answer") return event.fork ? [event.messageId, ...event.forkIds] : [];
  return event.type === "output" || event.type === "user-part" ? [event.messageId] : [];
}
