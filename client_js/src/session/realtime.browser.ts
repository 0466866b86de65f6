import type { ClientOptions, RealtimeClient } from "ably";
import { BaseRealtime, FetchRequest, Rest, WebSocketTransport } from "ably/modular";

/** Only those parts of ably-js that a session uses. */
export function createRealtime(options: ClientOptions): RealtimeClient {
  return new BaseRealtime({ ...options, plugins: { FetchRequest, Rest, WebSocketTransport } });
}
