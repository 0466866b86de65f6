/** The gateway's HTTP routes. */

import type { TokenDetails } from "ably";

import { type ErrorKind, StepwireError } from "../errors.ts";
import type { ConnectOptions, Receipt } from "../types.ts";
import { checkSize } from "../wire/encode.ts";
import { asObject, asText, defined, parseJson } from "../wire/message.ts";
import type { FilePart } from "../wire/ui.ts";

const TIMEOUT_MS = 15_000;

/** A token for the session's channel. With no `relayUrl`, the channel is on hosted Ably. */
export type Grant = TokenDetails & { relayUrl?: string };

export class Gateway {
  constructor(readonly options: ConnectOptions) {}

  async token(signal: AbortSignal): Promise<Grant> {
    const query = new URLSearchParams({ sessionName: this.options.session });
    return (await this.#request(`token?${query.toString()}`, signal)) as Grant;
  }

  /** Asks for a published event to be acted on. Asking twice does no harm. */
  async invoke(inputEventId: string, signal: AbortSignal): Promise<Receipt> {
    const body = { inputEventId, sessionName: this.options.session };
    const { runId, invocationId } = (await this.#request("chat", signal, body)) as Receipt;
    return { runId, invocationId };
  }

  /** Gives a file a URL that the agent and other viewers can read. */
  async filePart(file: Blob): Promise<FilePart> {
    checkSize((file.size * 4) / 3);
    const mediaType = file.type || "application/octet-stream";
    const bytes = new Uint8Array(await file.arrayBuffer());
    const base64 = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
    const url = `data:${mediaType};base64,${base64}`;
    return defined({ type: "file", url, mediaType, filename: (file as Partial<File>).name });
  }

  async #request(route: string, signal: AbortSignal, body?: object): Promise<object> {
    const { gateway, credentials, headers: given, fetch: send = fetch } = this.options;
    const url = `${gateway.replace(/\/+$/, "")}/api/${route}`;
    const headers = new Headers(typeof given === "function" ? await given() : given);
    if (body) headers.set("Content-Type", "application/json");
    const response = await send(url, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers,
      credentials,
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    const reply = asObject(parseJson(await response.text()));
    if (response.ok && (body ? "runId" : "token") in reply) return reply;
    const sentence = asText(reply.error) || `${url} gave no gateway's answer (${response.status}).`;
    // A 404 to a POST means that the gateway has not yet seen the event.
    const isEarly = body && response.status === 404;
    throw new StepwireError(isEarly ? "unreachable" : errorKind(response.status), sentence);
  }
}

export function errorKind(status: number): ErrorKind {
  if (status === 409) return "refused";
  if (status === 401 || status === 403) return "denied";
  return status >= 500 || status === 408 || status === 429 ? "unreachable" : "invalid";
}
