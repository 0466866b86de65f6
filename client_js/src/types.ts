/** The public types. Times are Unix milliseconds, by the channel's clock. */

import type { StepwireError } from "./errors.ts";
import type { DataPart, FilePart, UIMessage } from "./wire/ui.ts";

export interface ConnectOptions {
  /** The gateway's URL, without `/api`. In a browser it may be relative, such as `""`. */
  gateway: string;
  /** The session's name. Everyone who connects with it shares one conversation. */
  session: string;
  /** Sent with every request to the gateway. A function is called for each request. */
  headers?: HeadersInit | (() => HeadersInit | Promise<HeadersInit>);
  credentials?: RequestCredentials;
  fetch?: typeof fetch;
  /** Hears each transient data chunk. These never become part of a message. */
  onData?: (part: DataPart) => void;
}

/** What a user says: text, files or both. A file is a `Blob`, or a part that names its URL. */
export type Content =
  | string
  | {
      text?: string;
      files?: Iterable<Blob | FilePart>;
      data?: Iterable<DataPart>;
      /** Any JSON. Viewers and the app's hooks get it, and the model does not. */
      metadata?: object;
      /** The `id` that the message will have. By default it is the message's `key`. */
      id?: string;
      /** Its `key`, by default a new one. Sending it again, from any tab, has no second effect. */
      key?: string;
    };

/** The run that took an input, and the workflow that serves it. Null if there is none yet. */
export interface Receipt {
  readonly runId: string | null;
  readonly invocationId: string | null;
}

export type RunStatus = "active" | "suspended" | "complete" | "cancelled" | "error";
export type AttemptStatus = "active" | "complete" | "failed" | "cancelled" | "superseded";
export type Right = "read" | "send" | "approve" | "cancel" | "delete";

/** `connecting` lasts until the newest history is loaded. `failed` and `closed` are final. */
export type Connection = "connecting" | "live" | "reconnecting" | "failed" | "closed";

/**
 * Why no model reads a message: the server `refused` it, its sender `discarded` it, the agent was
 * `busy`, or it was `skipped`, with no run though work on a later message has begun.
 */
export type NotTaken = "refused" | "discarded" | "busy" | "skipped";

/** A place among alternatives, counted from 0. */
export interface Branch {
  readonly index: number;
  readonly count: number;
}

export interface Message extends UIMessage {
  /** Names the message in calls to the session, and is unique in it. */
  readonly key: string;
  /** On a user's message that the channel holds: the caller's id, unless the app itself sent it. */
  readonly sender?: string;
  /** Set on a resident agent's news, which no person wrote though it may have a `sender`. */
  readonly isNews?: true;
  /** The run that holds the message. Replies and steers have one; questions do not. */
  readonly runId?: string;
  readonly runStatus?: RunStatus;
  /** Only a message from this client is ever `sending` or `failed`. */
  readonly delivery: "sending" | "sent" | "failed";
  /** Why the delivery failed. */
  readonly error?: StepwireError;
  /** On a user's message that no model reads: why. Every viewer sees the same. */
  readonly notTaken?: NotTaken;
  /** What the app's `on_input` said of a message that it turned down. */
  readonly refusal?: string;
  /** On a steer: whether the model has read it, or the run ended before it could. */
  readonly steer?: "pending" | "consumed" | "unconsumed";
  /** On a question that has edits, and on the first message of a reply that has alternatives. */
  readonly branch?: Branch;
}

/** One try at a step. */
export interface Attempt {
  readonly status: AttemptStatus;
  readonly startedAt: number;
  readonly endedAt?: number;
  /** Token counts, by name. */
  readonly usage?: Readonly<Record<string, number>>;
  readonly model?: string;
  readonly finishReason?: string;
  /** Why it failed. An attempt that timed out, or whose worker died, gives no reason. */
  readonly error?: string;
  /** Once it has ended: the ids of the calls that will need approval when the run suspends. */
  readonly approvals?: readonly string[];
}

/** One model call or tool call. Only the output of its last attempt is shown. */
export interface Step {
  readonly id: string;
  readonly label?: string;
  readonly toolCallId?: string;
  readonly attempts: readonly Attempt[];
}

/** One workflow's share of a run. Its id is the workflow's id. */
export interface Invocation {
  readonly id?: string;
  readonly startedAt: number;
  readonly endedAt?: number;
  readonly steps: readonly Step[];
}

/** A tool call that waits for `approve` or `deny`, or for `answer`. */
export interface PendingCall {
  readonly toolCallId: string;
  readonly needs: "approval" | "result";
  /** The role that a caller needs to decide it, if it takes one. */
  readonly approver?: string;
}

/** How a tool call's wait was settled. */
export interface Decision {
  readonly toolCallId: string;
  readonly outcome: "approved" | "denied" | "result" | "error";
  /** The caller's id. It is absent if nobody decided, as when the request expired. */
  readonly sender?: string;
}

/** Why a run waits, and when it tries again. */
export interface Outage {
  readonly reason: string;
  readonly retryAt: number;
}

/** One reply. It has no messages if it stopped or failed before its first output. */
export interface Run {
  readonly id: string;
  readonly status: RunStatus;
  /** The key of the message that it answers. */
  readonly parent?: string;
  /** The failed or stopped run from whose finished steps it carries on. */
  readonly retries?: string;
  readonly cancelRequested: boolean;
  /** Why it failed. */
  readonly error?: string;
  /** The failure that it is waiting out, such as a model provider's rate limit. */
  readonly outage?: Outage;
  /** Its typed output, once it has completed with one. A large one is a reference, to `load`. */
  readonly output?: unknown;
  /** When its pending calls expire. */
  readonly expiresAt?: number;
  readonly pendingCalls: readonly PendingCall[];
  /** The answers that counted, oldest first. */
  readonly decisions: readonly Decision[];
  readonly invocations: readonly Invocation[];
  readonly branch?: Branch;
}

/** The session at one moment. Whatever has not changed is the same object as before. */
export interface Snapshot {
  /** The visible branch, followed by this client's messages that the channel does not yet hold. */
  readonly messages: readonly Message[];
  /** The runs on the visible branch, in the order in which they started. */
  readonly runs: readonly Run[];
  /** The runs on other branches that are active or suspended. `selectBranch` shows one. */
  readonly hiddenRuns: readonly Run[];
  /** Whether a run is active or about to start: the time to show a Stop button. */
  readonly busy: boolean;
  readonly connection: Connection;
  /** Why the connection is `failed` or `reconnecting`. */
  readonly error?: StepwireError;
  readonly hasOlder: boolean;
  /** Whether some messages are lost, or may be in a ledger that could not be reached. */
  readonly incomplete: boolean;
  /** Who the gateway takes this client for. Absent until it has said. */
  readonly caller?: {
    readonly id: string;
    readonly rights: readonly Right[];
    readonly roles: readonly string[];
  };
  /** Whether the app takes `steer` and `stopRun`. It always takes `cancel`. */
  readonly capabilities: { readonly steer: boolean; readonly stop: boolean };
}

/** One conversation. Every promise rejects with a `StepwireError`. */
export interface Session {
  readonly snapshot: Snapshot;
  /** Resolves once the newest history is loaded. */
  readonly ready: Promise<void>;
  /** Calls `listener` after each change, until the function that it returns is called. */
  subscribe(listener: (snapshot: Snapshot) => void): () => void;

  /** Shows the message at once, and resolves when a workflow has taken it. */
  send(content: Content): Promise<Receipt>;
  /** Adds a message to the active run, for its next model call. */
  steer(content: Content): Promise<void>;
  /** Asks again in other words, on a new branch. */
  edit(key: string, content: Content): Promise<Receipt>;
  /** Asks for another reply in place of a message (by key) or of a whole run (by id). */
  regenerate(keyOrRunId: string): Promise<Receipt>;
  /** Stops one run or, by default, every run that is open or about to start. */
  cancel(runId?: string): Promise<void>;

  approve(toolCallId: string): Promise<Receipt>;
  deny(toolCallId: string, reason?: string): Promise<Receipt>;
  /** Gives the result of a tool that runs in the browser. */
  answer(toolCallId: string, result: { output: unknown } | { error: string }): Promise<Receipt>;

  /**
   * Sends a message again (by key) that `failed`, was not taken or has no run yet: no model reads
   * it twice. Or carries on from the finished steps of a failed or stopped run (by id), by default
   * the last.
   */
  retry(keyOrRunId?: string): Promise<Receipt>;
  /** Gives up on a `failed` message. If the channel holds it, it stays there as `notTaken`. */
  discard(key: string): void;

  /** Shows another alternative to a message or a run, until anyone sends a new message. */
  selectBranch(keyOrRunId: string, index: number): void;
  /** Loads the turns before the oldest one that is loaded. */
  loadOlder(): Promise<void>;
  close(): void;
}
