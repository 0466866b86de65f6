/** The session: what a user can do, in terms of the feed, the outbox and the view. */

import { invalid, StepwireError } from "../errors.ts";
import type { Conversation, Update } from "../fold/conversation.ts";
import { COUNT } from "../fold/rules.ts";
import { Run } from "../fold/run.ts";
import type { Draft } from "../fold/transcript.ts";
import { type Node, runsOf } from "../fold/tree.ts";
import type { ConnectOptions, Content, Message, Receipt, Session, Snapshot } from "../types.ts";
import { input, type InputPart, stringify, toAbly, userMessage } from "../wire/encode.ts";
import { isTransient } from "../wire/events.ts";
import { may, rolesOf } from "../wire/identity.ts";
import { defined, type Headers, isObject, isText } from "../wire/message.ts";
import type { DataPart } from "../wire/ui.ts";
import { Feed } from "./feed.ts";
import { checkFileSize, filePart, reference } from "./files.ts";
import type { Gateway } from "./gateway.ts";
import { newId, Outbox, type Outgoing, receiptOf } from "./outbox.ts";
import { retrying } from "./retry.ts";
import { View } from "./view.ts";

const MAX_INLINE_BYTES = 48_000;

/** Joins a session. It returns at once, with a snapshot whose connection is `connecting`. */
export function connect(options: ConnectOptions): Session {
  const session = new LiveSession(options);
  session.open();
  return session;
}

/** @internal The gateway of a session, for the functions that take one. */
export function gatewayOf(session: Session): Gateway {
  if (session instanceof LiveSession) return session.feed.gateway;
  throw invalid("This is not a session from `connect` or `useSession`.");
}

/** A session that does nothing until `open`, and can be opened again after `close`. */
export class LiveSession implements Session {
  /** @internal Its type would bring in ably-js's, which need Node's. */
  readonly feed: Feed;
  readonly #outbox: Outbox;
  readonly #view: View;
  readonly #listeners = new Set<() => void>();
  #willNotify = false;

  constructor(options: ConnectOptions) {
    this.feed = new Feed(options, (update) => this.#changed(update));
    this.#outbox = new Outbox(this.feed, (read) => this.#until(read));
    this.#view = new View(this.feed, this.#outbox);
  }

  open(): void {
    this.feed.open();
  }

  close(): void {
    this.feed.stop();
  }

  get snapshot(): Snapshot {
    return this.#view.snapshot;
  }

  get ready(): Promise<void> {
    return this.#until(() => this.feed.buffer.foldedFrom !== undefined).then(() => undefined);
  }

  subscribe(listener: (snapshot: Snapshot) => void): () => void {
    let last = this.snapshot;
    return this.#listen(() => {
      if (last !== this.snapshot) listener((last = this.snapshot));
    });
  }

  async send(content: Content): Promise<Receipt> {
    const last = this.snapshot.messages.at(-1);
    const end = last?.delivery === "sending" ? last.key : this.#end()[0]?.id;
    return this.#say(content, (key) => {
      this.#reveal(end); // another branch may have been chosen during an upload, or while offline
      return this.#placeAtEnd(key);
    });
  }

  async steer(content: Content): Promise<void> {
    const shown = new Set(this.snapshot.runs.map(({ id }) => id));
    const runId = this.#conversation.stoppable.find(({ id }) => shown.has(id))?.id;
    if (!runId) throw invalid("No run is open, so there is nothing to steer.");
    await this.#say(content, () => ({ "run-id": runId }));
  }

  async edit(key: string, content: Content): Promise<Receipt> {
    const question = this.#node(key);
    if (question instanceof Run) throw invalid("Only a question can be edited.");
    return this.#say(content, () => ({ parent: question.parent, "fork-of": key }));
  }

  async regenerate(keyOrRunId: string): Promise<Receipt> {
    const run = this.#node(keyOrRunId);
    if (!(run instanceof Run)) throw invalid("Only a reply can be regenerated.");
    const keys = run.drafts.map(({ key }) => key);
    const index = Math.max(keys.indexOf(keyOrRunId), 0);
    const parent = keys[index - 1] ?? run.parent;
    return this.#askAgain({ "msg-regenerate": keys[index] ?? run.id, parent });
  }

  async cancel(runId?: string): Promise<void> {
    if (this.feed.buffer.foldedFrom === undefined && !runId) {
      // Which runs are open is not yet known, but what was sent so far must not get ahead.
      const early = this.#cancelEach(this.#cancelTargets());
      await Promise.all([early, this.ready.then(() => this.#cancelEach(this.#cancelTargets([])))]);
    } else {
      await this.#cancelEach(runId ? [{ "run-id": runId }] : this.#cancelTargets());
    }
  }

  async approve(toolCallId: string): Promise<Receipt> {
    return this.#answer(toolCallId, { kind: "tool-approval-response", approved: "true" });
  }

  async deny(toolCallId: string, reason?: string): Promise<Receipt> {
    return this.#answer(toolCallId, { kind: "tool-approval-response", approved: "false", reason });
  }

  async answer(toolCallId: string, result: { output: unknown } | { error: string }) {
    if ("error" in result) {
      return this.#answer(toolCallId, { kind: "tool-result-error" }, { message: result.error });
    }
    const { gateway, signal } = this.feed;
    const json = new Blob([stringify(result.output)], { type: "application/json" });
    const isLarge = json.size > MAX_INLINE_BYTES;
    const output = isLarge ? await retrying(signal, () => reference(gateway, json)) : result.output;
    return this.#answer(toolCallId, { kind: "tool-result" }, { output });
  }

  async retry(keyOrRunId = this.#lastToWork()): Promise<Receipt> {
    if (!keyOrRunId) throw invalid("There is no run to retry.");
    const failed = this.#outbox.failed(keyOrRunId);
    if (failed && !this.#conversation.withdrawn.has(keyOrRunId))
      return this.#outbox.deliver(failed);
    const node = this.#node(keyOrRunId);
    if (node instanceof Run) return this.#askAgain({ "retry-of": node.id, parent: node.parent });
    const message = this.snapshot.messages.find(({ key }) => key === keyOrRunId);
    if (message?.notTaken) {
      if (failed) this.#outbox.remove(failed);
      return this.#sendAgain(message);
    }
    if (node.replies) throw invalid(`The message '${keyOrRunId}' has not failed.`);
    // The channel holds it, but its sender may never have reached the gateway.
    const { id: key, eventId } = node;
    return this.#outbox.deliver({ key, kind: "question", pieces: () => [], message, eventId });
  }

  discard(key: string): void {
    const failed = this.#outbox.failed(key);
    if (!failed) throw invalid(`Nothing with the key '${key}' has failed.`);
    this.#outbox.remove(failed);
    void this.#outbox.withdraw(key, "discarded");
  }

  selectBranch(keyOrRunId: string, index: number): void {
    const { tree } = this.#conversation;
    const sibling = tree.siblings.get(this.#node(keyOrRunId))?.[index];
    if (!sibling) throw invalid(`'${keyOrRunId}' has no branch ${index}.`);
    tree.selected.push(sibling);
    this.#changed();
  }

  async loadOlder(): Promise<void> {
    await this.ready;
    await this.feed.extend(true);
  }

  get #conversation(): Conversation {
    return this.feed.buffer.conversation;
  }

  #node(keyOrRunId: string): Node {
    const { runs, tree } = this.#conversation;
    const node = tree.owners.get(keyOrRunId) ?? runs.get(keyOrRunId);
    if (!node) throw invalid(`No message or run is called '${keyOrRunId}'.`);
    return node;
  }

  /** The last node of the visible branch, and its messages. */
  #end(): [Node?, Draft[]?] {
    return [...this.#conversation.tree.path()].at(-1) ?? [];
  }

  /** Shows the branch that a message or a run is on. */
  #reveal(keyOrRunId: string | undefined): void {
    const { runs, tree } = this.#conversation;
    const node = tree.owners.get(keyOrRunId) ?? runs.get(keyOrRunId);
    if (!node || tree.path().has(node)) return;
    tree.selected.push(node);
    this.#changed();
  }

  /** The last message before `key` that the channel holds, or is about to. */
  #keyBefore(key: string): string | undefined {
    const { messages } = this.snapshot;
    const { owners } = this.#conversation.tree;
    const end = messages.findIndex((message) => message.key === key);
    return messages
      .slice(0, end < 0 ? undefined : end)
      .findLast((message) => message.delivery !== "failed" || owners.has(message.key))?.key;
  }

  /** Where a new question goes. A reply with no message cannot be its parent, so it is named. */
  #placeAtEnd(key: string): Headers {
    const [last, drafts] = this.#end();
    return { parent: this.#keyBefore(key), "after-run": drafts?.length ? undefined : last?.id };
  }

  /** Sends the content of a message that was not taken, in its place if nothing has followed. */
  async #sendAgain({ key, id, parts, metadata, notTaken, steer }: Message): Promise<Receipt> {
    if (notTaken === "skipped") {
      // Its run may only be late, and then the model must not read it twice.
      await this.#outbox.withdraw(key, "discarded");
      const { runs, served } = this.#conversation;
      const run = runs.get(served.get(key));
      if (run && !run.turnedAway) return receiptOf(run);
    }
    const content = {
      text: parts.flatMap((part) => (part.type === "text" ? part.text : [])).join("\n\n"),
      files: parts.filter((part) => part.type === "file"),
      data: parts.filter((part): part is DataPart => part.type.startsWith("data-")),
      metadata: isObject(metadata) ? metadata : undefined,
    };
    const isLast = this.snapshot.messages.at(-1)?.key === key;
    return isLast && !steer ? this.edit(key, { ...content, id }) : this.send(content);
  }

  /** The newest run, unless an earlier one has resumed since. */
  #lastToWork(): string | undefined {
    const turnOf = (run: Run) => run.returns.at(-1) ?? run.first.serial;
    const runs = runsOf(this.#conversation.tree.path());
    return runs.sort((a, b) => (turnOf(a) < turnOf(b) ? -1 : 1)).at(-1)?.id;
  }

  #askAgain(place: Headers): Promise<Receipt> {
    const key = newId();
    const pieces = () => [input({ "codec-message-id": key, ...place }, { kind: "regenerate" })];
    return this.#outbox.deliver({ key, kind: "regenerate", pieces });
  }

  /** Sends a question, an edit or a steer. `place` gives the headers that say where it goes. */
  #say(content: Content, place: (key: string) => Headers): Promise<Receipt> {
    const given = isText(content) ? { text: content } : content;
    const { text = "", files = [], data = [], key = newId(), id = key, metadata } = given;
    const attachments = [...files];
    const words: InputPart[] = text.trim() ? [{ type: "text", text }, ...data] : [...data];
    if (words.length + attachments.length === 0) throw invalid("The message is empty.");
    attachments.forEach(checkFileSize);

    const { "run-id": runId, "fork-of": replaces } = place(key);
    const show = (parts: InputPart[]) => {
      const pieces = userMessage({ "codec-message-id": key, ...place(key) }, id, parts, metadata);
      toAbly(key, pieces); // throws if it is too large
      const steer = runId ? "pending" : undefined;
      event.message = defined<Message>({
        key,
        id,
        role: "user",
        parts,
        metadata,
        delivery: "sending",
        runId,
        steer,
      });
      this.#changed();
      return pieces;
    };
    const event: Outgoing = {
      key,
      eventId: key,
      kind: runId ? "steer" : "question",
      replaces,
      pieces: async () => {
        const read = attachments.map((file) =>
          filePart(this.feed.gateway, file, attachments.length),
        );
        return show([...(await Promise.all(read)), ...words]);
      },
    };
    show(words); // its files join it once they have their URLs
    return this.#outbox.deliver(event);
  }

  /** The open runs, `own` inputs, and those of other tabs or an earlier load that wait for a run. */
  #cancelTargets(own = this.#outbox.awaitingRun): Headers[] {
    const { stoppable, waiting, earlyCancels } = this.#conversation;
    const others = [...waiting.keys()].filter(
      (key) => !earlyCancels.has(key) && !this.#outbox.events.some((each) => each.key === key),
    );
    return [
      ...stoppable.map(({ id }) => ({ "run-id": id })),
      ...[...others, ...own].map((key) => ({ "input-codec-message-id": key })),
    ];
  }

  async #cancelEach(targets: Headers[]): Promise<void> {
    const cancel = (transport: Headers) =>
      this.#outbox.deliver({
        key: newId(),
        kind: "cancel",
        isUrgent: "run-id" in transport,
        pieces: () => [{ name: "ai-cancel", transport }],
      });
    await Promise.all(targets.map(cancel));
  }

  #answer(toolCallId: string, codec: Headers, data?: object): Promise<Receipt> {
    const { runs } = this.#conversation;
    const run = [...runs.values()].findLast(({ calls }) => calls.has(toolCallId));
    if (!run) throw invalid(`No tool call has the id '${toolCallId}'.`);
    const { messageId, askedAt, approver } = run.calls.get(toolCallId) ?? {};
    const transport = { "run-id": run.id, "codec-message-id": messageId, "asked-at": askedAt };
    const pieces = [input(transport, { ...codec, toolCallId }, data)];
    toAbly(newId(), pieces); // throws if it is too large
    const checked = async () => {
      if (codec.approved === "true") await this.#requireApprover(approver);
      return pieces;
    };
    return this.#outbox.deliver({ key: toolCallId, kind: "answer", pieces: checked });
  }

  /** A published approval stands, so `authorize` has its say first: our token may be old. */
  async #requireApprover(role: string | undefined): Promise<void> {
    const { clientId } = await this.feed.gateway.token();
    if (!may(clientId, "approve")) throw new StepwireError("denied", "You may not approve this.");
    if (role && !rolesOf(clientId).includes(role)) {
      throw new StepwireError("denied", `Only a caller with the role '${role}' may approve this.`);
    }
  }

  #changed(update?: Update): void {
    const event = update?.verdict === COUNT ? update.event : undefined;
    if (event && isTransient(event)) {
      const part = defined({ type: event.codec.kind, id: event.codec.id, data: event.data });
      queueMicrotask(() => this.feed.options.onData?.(part as DataPart));
      return;
    }
    this.#view.note(update);
    if (this.#willNotify) return;
    this.#willNotify = true;
    queueMicrotask(() => {
      this.#willNotify = false;
      // Each in a task of its own, so that one that throws does not silence the others.
      for (const listener of this.#listeners) {
        queueMicrotask(() => {
          if (this.#listeners.has(listener)) listener();
        });
      }
    });
  }

  #listen(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  }

  #until<T>(read: () => T | undefined): Promise<T> {
    const { signal } = this.feed;
    return new Promise((resolve, reject) => {
      const check = () => {
        const value = read();
        if (value) resolve(value);
        else if (signal.aborted) reject(signal.reason as StepwireError);
        else return;
        stop();
      };
      const stop = this.#listen(check);
      check();
    });
  }
}
