import { createContext } from "preact";
import { useContext, useEffect, useState } from "preact/hooks";

import { connect, type Session, type Snapshot } from "../../src/index.ts";
import { answerBrowserTools } from "./browserTools.ts";
import { saveUnsent } from "./unsent.ts";

export const SessionContext = createContext<Session | undefined>(undefined);

/** Connects for as long as the component lives, and renders it at most once a frame. */
export function useSession(name: string): [Session, Snapshot] {
  const [session] = useState(() => connect({ gateway: "", session: name }));
  const [snapshot, setSnapshot] = useState(session.snapshot);
  useEffect(() => {
    let frame = 0;
    const show = () => {
      frame = 0;
      setSnapshot(session.snapshot);
    };
    const stopShowing = session.subscribe(() => (frame ||= requestAnimationFrame(show)));
    const stopAnswering = answerBrowserTools(session);
    saveUnsent(session, name);
    show();
    return () => {
      stopShowing();
      stopAnswering();
      cancelAnimationFrame(frame);
      closeWhenIdle(session);
    };
  }, [session]);
  return [session, snapshot];
}

/** Closing at once would lose a message that is still on its way. */
function closeWhenIdle(session: Session): void {
  function check({ busy, messages }: Snapshot) {
    if (!busy && messages.every(({ delivery }) => delivery !== "sending")) session.close();
  }

  session.subscribe(check);
  check(session.snapshot);
}

export function useCurrentSession(): Session {
  return useContext(SessionContext) as Session;
}
