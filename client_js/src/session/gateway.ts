/** Requests to the gateway. */

import { type ErrorKind, invalid, StepwireError } from "../errors.ts";
import type { ConnectOptions } from "../types.ts";
import { asObject, asText, isObject, isText, parseJson } from "../wire/message.ts";

const TIMEOUT_MS = 15_000;
/** For requests that carry a file or a whole session. */
export const SLOW_MS = 300_000;

/** The gateway, for as long as `signal` lasts. */
export class Gateway {
  constructor(
    readonly options: ConnectOptions,
    readonly signal: AbortSignal,
  ) {}

  inSession(route: string, query?: Record<string, string>): string {
    const sessionName = this.options.session;
    return `${route}?${new URLSearchParams({ sessionName, ...query }).toString()}`;
  }

  post<T>(route: string, fields: object): Promise<T> {
    const body = JSON.stringify({ ...fields, sessionName: this.options.session });
    return this.ask(route, { method: "POST", body });
  }

  /** One try at a route that answers with a JSON object. */
  async ask<T>(route: string, init?: RequestInit, timeout?: number): Promise<T> {
    const response = await this.request(route, init, timeout);
    const reply = parseJson(await response.text());
    if (isObject(reply)) return reply as T;
    throw invalid(noGateway(response));
  }

  async request(route: string, init?: RequestInit, timeout = TIMEOUT_MS): Promise<Response> {
    const { gateway, credentials, headers: given, fetch: send = fetch } = this.options;
    const headers = new Headers(typeof given === "function" ? await given() : given);
    if (isText(init?.body)) headers.set("Content-Type", "application/json");
    const response = await send(`${gateway.replace(/\/+$/, "")}/api/${route}`, {
      ...init,
      headers,
      credentials,
      signal: AbortSignal.any([this.signal, AbortSignal.timeout(timeout)]),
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
