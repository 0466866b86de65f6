import { type ClientOptions, Realtime, type RealtimeClient } from "ably";

/** ably-js for Node. Bundlers take `realtime.browser` in its place. */
export function createRealtime(options: ClientOptions): RealtimeClient {
  return new Realtime({ ...options, transports: ["web_socket"], useBinaryProtocol: false });
}
