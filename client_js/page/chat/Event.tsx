import { memo } from "preact/compat";

import type { Message } from "../../src/index.ts";
import { Markdown } from "../markdown/Markdown.tsx";
import { textOf } from "../session/parts.ts";

const REPORT = /^\[Report from (.+), not from the user\]\n/;

/** Whether the model reads this in the user's role though no person said it. */
export function isEvent({ role, delivery, sender, isNews }: Message): boolean {
  return role === "user" && delivery === "sent" && (isNews ?? !sender);
}

/** A resident agent's news, a background child's report, or a steer from the app's own code. */
export const Event = memo(function Event({ message }: { message: Message }) {
  const text = textOf(message);
  const [heading = "", child] = REPORT.exec(text) ?? [];
  const isUnread = message.notTaken !== undefined || message.steer === "unconsumed";
  return (
    <article class={message.runId ? "event node" : "event"}>
      <h2>{child ? `Report from ${child}` : "Event"}</h2>
      <div class="event-text">{child ? <Markdown text={text.slice(heading.length)} /> : text}</div>
      {isUnread && <p class="aside">This reply did not read it. {message.refusal}</p>}
    </article>
  );
});
