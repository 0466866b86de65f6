import type { ConnectOptions, Session } from "../types.ts";

/** Joins a session. It returns at once, with a snapshot whose connection is `connecting`. */
export declare function connect(options: ConnectOptions): Session;
