import { useEffect, useMemo, useRef, useSyncExternalStore } from "react";

import { LiveSession } from "./session/session.ts";
import type { ConnectOptions, Session, Snapshot } from "./types.ts";

/**
 * Joins a session for as long as the component is mounted, and renders it after each change.
 * A new `gateway` or `session` joins afresh. The other options may change freely.
 */
export function useSession(options: ConnectOptions): Snapshot & { readonly session: Session } {
  const latest = useRef(options);
  useEffect(() => {
    latest.current = options;
  });

  const { gateway, session: name } = options;
  const { session, subscribe, read } = useMemo(() => {
    const current = new Proxy(options, {
      get: (_, option: keyof ConnectOptions) =>
        option === "gateway" || option === "session" ? options[option] : latest.current[option],
    });
    const session = new LiveSession(current);
    return { session, subscribe: session.subscribe.bind(session), read: () => session.snapshot };
  }, [gateway, name]);

  useEffect(() => {
    session.open();
    return () => session.close();
  }, [session]);

  const snapshot = useSyncExternalStore(subscribe, read, read);
  return useMemo(() => ({ ...snapshot, session }), [snapshot, session]);
}
