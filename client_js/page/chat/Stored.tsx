import { createContext } from "preact";
import { useEffect, useState } from "preact/hooks";

import { isReference, load as loadWhole } from "../../src/index.ts";
import { type Action, useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Problem } from "../widgets/Problem.tsx";

export const SessionName = createContext("");

/** Where the gateway serves a file of this session, if `url` names one. */
export function storedFileUrl(url: string, sessionName: string): string | undefined {
  const id = /^stepwire-file:([0-9a-f]{64})$/.exec(url)?.[1];
  return id && `/api/files/${id}?${new URLSearchParams({ sessionName }).toString()}`;
}

export interface Stored {
  /** The value or, until a large one is loaded, the reference to it. */
  value: unknown;
  isWhole: boolean;
  action: Action;
  load: () => void;
}

/** A tool's input or output. A large one loads when the user asks or, if `isNeeded`, at once. */
export function useStored(given: unknown, isNeeded = false): Stored {
  const session = useCurrentSession();
  const action = useAction();
  const [loaded, setLoaded] = useState<{ url: string; value: unknown }>();
  const url = isReference(given) ? given.stepwireFile : undefined;
  const isLoaded = loaded !== undefined && loaded.url === url;

  function load() {
    if (url) action.run(async () => setLoaded({ url, value: await loadWhole(session, given) }));
  }

  useEffect(() => {
    if (isNeeded && !isLoaded) load();
  }, [isNeeded, url]);
  return { value: isLoaded ? loaded.value : given, isWhole: isLoaded || !url, action, load };
}

/** The start of a large value, and a button for the rest. */
export function Preview({ stored, show }: { stored: Stored; show: (text: string) => string }) {
  const { value, action, load } = stored;
  if (!isReference(value)) return null;
  return (
    <>
      <button type="button" class="button" aria-disabled={action.pending} onClick={load}>
        Show all {Math.ceil(value.bytes / 1000).toLocaleString("en")} kB
      </button>
      <Problem text={action.problem} />
      <div>{show(value.preview)}…</div>
    </>
  );
}
