import type { ComponentChild } from "preact";

import type { Message, Run } from "../../src/index.ts";
import { Question } from "./Question.tsx";
import { Reply } from "./Reply.tsx";
import { RunFooter } from "./RunFooter.tsx";

interface TranscriptProps {
  messages: readonly Message[];
  runs: readonly Run[];
  busy: boolean;
}

/** Each row is memoised on objects that keep their identity, so a token renders one message. */
export function Transcript({ messages, runs, busy }: TranscriptProps) {
  const runsById = new Map(runs.map((run) => [run.id, run]));
  const lastKeys = new Map<string | undefined, string>();
  for (const message of messages) lastKeys.set(message.runId, message.key);

  // A run's footer follows its last message or, if it has said nothing, its question.
  const footers = new Map<string | undefined, ComponentChild[]>();
  const firstActive = runs.find((run) => run.status === "active");
  for (const run of runs) {
    const after = lastKeys.get(run.id) ?? run.parent;
    const queued = run.status === "active" && run !== firstActive;
    const footer = <RunFooter key={`run ${run.id}`} run={run} queued={queued} busy={busy} />;
    footers.set(after, [...(footers.get(after) ?? []), footer]);
  }

  const rows = messages.flatMap((message) => [
    message.role === "user" ? (
      <Question key={message.key} message={message} busy={busy} />
    ) : (
      <Reply key={message.key} message={message} run={runsById.get(message.runId ?? "")} />
    ),
    ...(footers.get(message.key) ?? []),
  ]);
  const isStarting = busy && !firstActive && !footers.has(messages.at(-1)?.key);
  return (
    <div class="transcript">
      {rows}
      {isStarting && (
        <div class="run-footer actions">
          <span class="status active">Starting</span>
        </div>
      )}
    </div>
  );
}
