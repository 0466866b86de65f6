/** The ending of a run whose messages the channel has lost, as when its store goes back in time. */

import type { Run } from "../fold/run.ts";
import { AGENT_ID } from "../wire/identity.ts";
import { type ChannelMessage, fromAbly, type Headers } from "../wire/message.ts";

const LOST_CODE = "90003";
const LOST = "The channel lost this run's newest messages. Its work may have taken effect.";

export function isLostEnding({ name, transport }: ChannelMessage): boolean {
  return name === "ai-run-end" && transport["error-code"] === LOST_CODE;
}

/** The start and the end that the agent publishes for such a run, once it knows. */
export function lostEnding({ id, parent, first }: Run): ChannelMessage[] {
  const message = (name: string, headers: Headers): ChannelMessage => ({
    ...fromAbly({ name, clientId: AGENT_ID }),
    transport: { "run-id": id, parent, ...headers },
  });
  return [
    message("ai-run-start", { "msg-regenerate": first.regenerates, "retry-of": first.retries }),
    message("ai-run-end", {
      "run-reason": "error",
      "error-code": LOST_CODE,
      "error-message": LOST,
    }),
  ];
}
