/** What a viewer knows of a run: its status, its steps and their attempts, and its messages. */

import type { AttemptStatus, RunStatus } from "../types.ts";
import type { Opening, RunEnd, RunSuspend, StepEnd, StepStart } from "../wire/events.ts";
import { type Draft, Transcript } from "./transcript.ts";

export interface Attempt {
  readonly start: StepStart;
  status: AttemptStatus;
  endedAt?: number;
  end?: StepEnd;
}

/** One reply, across all of its invocations. */
export class Run {
  id: string;
  status: RunStatus = "active";
  cancelRequested = false;
  readonly parent: string | undefined;
  readonly regenerates: string | undefined;
  /** The events with which each invocation took the run and gave it up, oldest first. */
  readonly openings: Opening[] = [];
  readonly closings: (RunSuspend | RunEnd)[] = [];
  /** Each step's attempts, by step id. Only the last one's output is shown. */
  readonly steps = new Map<string, Attempt[]>();
  readonly transcript = new Transcript();

  constructor(first: Opening) {
    this.id = first.runId;
    this.parent = first.parent;
    this.regenerates = first.regenerates;
  }

  get drafts(): Draft[] {
    return [...this.transcript.drafts.values()];
  }
}
