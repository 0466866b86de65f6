/** Gets a client's events onto the channel and to the gateway, once each and in order. */

import { StepwireError } from "../errors.ts";
import type { Message, Receipt } from "../types.ts";
import { type Piece, toAbly } from "../wire/encode.ts";
import type { Feed } from "./feed.ts";
import { asFailure, retrying } from "./retry.ts";

/** Resolves with the first value of `read` that is truthy, or rejects when the session ends. */
export type Until = <T>(read: () => T | undefined) => Promise<T>;

/** An event on its way. */
export interface Outgoing {
  /** The key of its message or, for an answer, the id of its tool call. */
  readonly key: string;
  readonly kind: "question" | "steer" | "regenerate" | "answer" | "cancel";
  /** Called when the event's turn to be published comes. */
  readonly pieces: () => Piece[] | Promise<Piece[]>;
  /** What to show until the channel echoes it. */
  message?: Message;
  /** The key of the question that it edits. */
  replaces?: string;
  error?: StepwireError;
}

export function newId(): string {
  // Not `randomUUID`, which a page lacks when it is served over plain HTTP.
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Outbox {
  readonly #events = new Map<string, Outgoing>();
  readonly #eventIds = new WeakMap<Outgoing, string>();
  #published: Promise<unknown> = Promise.resolve();

  constructor(
    readonly feed: Feed,
    readonly until: Until,
  ) {}

  /** The events that have failed, are on their way, or wait for their run to start. */
  get events(): Outgoing[] {
    const { served } = this.feed.log.conversation.state;
    for (const key of this.#events.keys()) if (served.has(key)) this.#events.delete(key);
    return [...this.#events.values()];
  }

  /** The keys of the inputs whose run is still to start. */
  get awaitingRun(): string[] {
    const { earlyCancels } = this.feed.log.conversation.state;
    return this.events
      .filter((event) => startsRun(event) && !event.error && !earlyCancels.has(event.key))
      .map(({ key }) => key);
  }

  failed(key: string): Outgoing {
    const event = this.events.find((each) => each.key === key && each.error);
    if (!event) throw new StepwireError("invalid", `Nothing with the key '${key}' has failed.`);
    return event;
  }

  remove(event: Outgoing): void {
    if (this.#events.get(event.key) === event) this.#events.delete(event.key);
    this.feed.changed();
  }

  /** Delivers an event, for the first time or again. */
  async deliver(event: Outgoing): Promise<Receipt> {
    const { feed } = this;
    const eventId = this.#eventIds.get(event) ?? newId();
    this.#eventIds.set(event, eventId);
    this.#events.set(event.key, event);
    event.error = undefined;
    feed.changed();
    try {
      const publishing = this.#published.then(() => this.#publish(eventId, event));
      this.#published = publishing.catch(() => undefined);
      await publishing;
      // Hosted Ably refuses nothing, so the verdict that counts is that of our own fold.
      const verdict = await this.until(() => feed.log.conversation.received.get(eventId));
      if (verdict.kind === "refuse") throw new StepwireError("refused", verdict.reason);
      const receipt =
        event.kind === "steer"
          ? { runId: null, invocationId: null }
          : await retrying(feed.signal, () => feed.gateway.invoke(eventId, feed.signal));
      if (!startsRun(event)) this.remove(event);
      return receipt;
    } catch (error) {
      event.error = asFailure(error);
      if (!event.message && event.error.kind !== "unreachable") this.remove(event);
      feed.changed();
      throw event.error;
    }
  }

  async #publish(eventId: string, event: Outgoing): Promise<void> {
    const { feed } = this;
    await retrying(feed.signal, async () => {
      const link = await this.until(() => feed.liveLink);
      // Hosted Ably remembers a message's id for only two minutes, but the log does for ever.
      if (feed.log.conversation.received.has(eventId)) return;
      await link.publish(toAbly(eventId, await event.pieces()));
    });
  }
}

function startsRun({ kind }: Outgoing): boolean {
  return kind === "question" || kind === "regenerate";
}
