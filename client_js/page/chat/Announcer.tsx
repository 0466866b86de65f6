import { useEffect, useRef, useState } from "preact/hooks";

import type { Message, Run, RunStatus, Snapshot } from "../../src/index.ts";
import { replyText } from "../session/runs.ts";

const SPOKEN_LENGTH = 400;

/** Tells a screen reader when a run starts, waits or ends. It never hears single tokens. */
export function Announcer({ snapshot: { runs, messages } }: { snapshot: Snapshot }) {
  const open = useRef(new Map<string, RunStatus>());
  const [announcement, setAnnouncement] = useState<string>();

  useEffect(() => {
    const news: string[] = [];
    for (const run of runs) {
      const before = open.current.get(run.id);
      const isOpen = run.status === "active" || run.status === "suspended";
      if (before !== run.status && (before || isOpen)) news.push(describe(run, runs, messages));
      if (isOpen) open.current.set(run.id, run.status);
      else open.current.delete(run.id);
    }
    if (news.length > 0) setAnnouncement(news.join(" "));
  }, [runs, messages]);

  return (
    <p class="unseen" role="status" aria-label="Progress">
      {announcement}
    </p>
  );
}

function describe(run: Run, runs: readonly Run[], messages: readonly Message[]): string {
  switch (run.status) {
    case "active":
      return "The assistant is replying.";
    case "suspended":
      return "A tool call in the last reply is waiting for you.";
    case "cancelled":
      return "The reply was stopped.";
    case "error":
      return `The reply failed. ${run.error ?? ""}`;
    case "complete": {
      const text = replyText({ messages, runs }, run);
      return text.length > SPOKEN_LENGTH ? "A long reply is ready." : `The assistant said: ${text}`;
    }
  }
}
