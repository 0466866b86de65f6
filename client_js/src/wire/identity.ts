/** Who is speaking: client ids, and the rights that ride in them. */

import type { Right, Snapshot } from "../types.ts";

export const AGENT_ID = "stepwire-agent";

const RIGHTS: Right[] = ["read", "send", "approve", "cancel"];

/** Whether an id such as `alice~acrs` grants a right. One that lists no rights has them all. */
export function may(clientId = "", right: Right): boolean {
  const mark = clientId.lastIndexOf("~");
  return mark < 0 || clientId.includes(right.charAt(0), mark);
}

/** The caller's own id, without the rights. */
export function callerId(clientId = ""): string {
  return clientId.replace(/~[^~]*$/, "");
}

export function callerOf(clientId: string): Snapshot["caller"] {
  return {
    id: callerId(clientId),
    rights: RIGHTS.filter((right) => may(clientId, right)),
  };
}
