/** The gateway's HTTP routes. */

import type { TokenDetails } from "ably";

import { type ErrorKind, StepwireError } from "../errors.ts";
import type { ConnectOptions, Receipt } from "../types.ts";
import {
  type AblyMessage,
  asObject,
  asText,
  defined,
  fromAbly,
  isObject,
  parseJson,
} from "../wire/message.ts";
import type { FilePart, Reference } from "../wire/ui.ts";
import type { Page } from "./link.ts";
import { retrying } from "./retry.ts";

const TIMEOUT_MS = 15_000;
const SLOW_MS = 300_000;
const MAX_INLINE_FILE_BYTES = 8 * 1024;
const MAX_FILE_BYTES = 16 * 1024 * 1024;
const PREVIEW_BYTES = 2000;

/** A token for the session's channel. With no `relayUrl`, the channel is on hosted Ably. */
export type Grant = TokenDetails & { relayUrl?: string };

export class Gateway {
  constructor(readonly options: ConnectOptions) {}

  async token(signal: AbortSignal): Promise<Grant> {
    return this.#json(this.#inSession("token"), signal);
  }

  /** Asks for a published event to be acted on. Asking twice does no harm. */
  async invoke(inputEventId: string, signal: AbortSignal): Promise<Receipt> {
    const body = JSON.stringify({ inputEventId, sessionName: this.options.session });
    const post = { method: "POST", body };
    const { runId, invocationId } = await this.#json<Receipt>("chat", signal, post);
    return { runId, invocationId };
  }

  /** The ledger's turns before a serial or, with none, its newest. */
  async history(before = "", signal: AbortSignal): Promise<Page> {
    const route = this.#inSession("history", { before });
    const page = await this.#json<{ messages: AblyMessage[]; hasOlder: boolean }>(route, signal);
    return { messages: page.messages.map(fromAbly), hasOlder: page.hasOlder, beginsWhole: true };
  }

  /** Gives a file a URL that the agent and other viewers can read. */
  async filePart(file: Blob, signal: AbortSignal): Promise<FilePart> {
    const mediaType = file.type || "application/octet-stream";
    let url;
    if (file.size > MAX_INLINE_FILE_BYTES) {
      url = await this.#upload(file, signal);
    } else {
      const bytes = new Uint8Array(await file.arrayBuffer());
      url = `data:${mediaType};base64,${btoa(String.fromCharCode(...bytes))}`;
    }
    return defined({ type: "file", url, mediaType, filename: (file as Partial<File>).name });
  }

  /** Stores a value's JSON, and gives what stands in for it. */
  async reference(json: Blob, signal: AbortSignal): Promise<Reference> {
    const stepwireFile = await this.#upload(json, signal);
    return { stepwireFile, bytes: json.size, preview: await json.slice(0, PREVIEW_BYTES).text() };
  }

  async download(url: string, signal: AbortSignal): Promise<Blob> {
    const id = /^stepwire-file:(\w+)$/.exec(url)?.[1];
    if (!id) throw new StepwireError("invalid", "This is not the URL of a session's file.");
    const route = this.#inSession(`files/${id}`);
    return retrying(signal, async () => (await this.#send(route, signal, {}, SLOW_MS)).blob());
  }

  /** Exports the session, or deletes it. */
  session(method: "GET" | "DELETE", signal: AbortSignal): Promise<object> {
    const route = this.#inSession("session");
    return retrying(signal, () => this.#json(route, signal, { method }, SLOW_MS));
  }

  async #upload(body: Blob, signal: AbortSignal): Promise<string> {
    if (body.size > MAX_FILE_BYTES) {
      throw new StepwireError("invalid", "This file is too large: the limit is 16 MiB.");
    }
    const route = this.#inSession("files");
    const post = () => this.#json<FilePart>(route, signal, { method: "POST", body }, SLOW_MS);
    return (await retrying(signal, post)).url;
  }

  #inSession(route: string, query?: Record<string, string>): string {
    const sessionName = this.options.session;
    return `${route}?${new URLSearchParams({ sessionName, ...query }).toString()}`;
  }

  async #json<T>(route: string, signal: AbortSignal, init?: RequestInit, timeout?: number) {
    const response = await this.#send(route, signal, init, timeout);
    const reply = parseJson(await response.text());
    if (isObject(reply)) return reply as T;
    throw new StepwireError("invalid", noGateway(response));
  }

  async #send(route: string, signal: AbortSignal, init: RequestInit = {}, timeout = TIMEOUT_MS) {
    const { gateway, credentials, headers: given, fetch: send = fetch } = this.options;
    const headers = new Headers(typeof given === "function" ? await given() : given);
    if (route === "chat") headers.set("Content-Type", "application/json");
    const response = await send(`${gateway.replace(/\/+$/, "")}/api/${route}`, {
      method: "GET",
      ...init,
      headers,
      credentials,
      signal: AbortSignal.any([signal, AbortSignal.timeout(timeout)]),
    });
    if (response.ok) return response;
    const sentence = asText(asObject(parseJson(await response.text())).error);
    // This 404 means that the gateway has not yet seen the event.
    const isEarly = route === "chat" && response.status === 404;
    const kind = isEarly ? "unreachable" : errorKind(response.status);
    throw new StepwireError(kind, sentence || noGateway(response));
  }
}

function noGateway({ url, status }: Response): string {
  return `${url} gave no gateway's answer (${status}).`;
}

export function errorKind(status: number): ErrorKind {
  if (status === 409) return "refused";
  if (status === 401 || status === 403) return "denied";
  return status >= 500 || status === 408 || status === 429 ? "unreachable" : "invalid";
}
