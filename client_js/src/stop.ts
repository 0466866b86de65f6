import { gatewayOf } from "./session/session.ts";
import type { Session } from "./types.ts";

/** Has an `Agent`'s run sum up its findings and end. Resolves when its workflow accepts. */
export async function stopRun(session: Session, reason: string, runId?: string): Promise<void> {
  await gatewayOf(session).post("stop", { reason, runId });
}
