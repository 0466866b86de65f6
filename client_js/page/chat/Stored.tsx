import { createContext } from "preact";
import { useState } from "preact/hooks";

import { isReference, load as loadWhole } from "../../src/index.ts";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Problem } from "../widgets/Problem.tsx";

export const SessionName = createContext("");

/** Where the gateway serves a file of this session, if `url` names one. */
export function storedFileUrl(url: string, sessionName: string): string | undefined {
  const id = /^stepwire-file:([0-9a-f]{64})$/.exec(url)?.[1];
  return id && `/api/files/${id}?${new URLSearchParams({ sessionName }).toString()}`;
}

/** A tool's value. A large one shows its preview until the user asks for the rest. */
export function Loadable({ value, show }: { value: unknown; show: (value: unknown) => string }) {
  const session = useCurrentSession();
  const action = useAction();
  const [loaded, setLoaded] = useState<{ url: string; text: string }>();
  if (!isReference(value)) return <>{show(value)}</>;
  const url = value.stepwireFile;
  if (loaded?.url === url) return <>{loaded.text}</>;
  const load = async () => setLoaded({ url, text: show(await loadWhole(session, value)) });
  return (
    <>
      <button
        type="button"
        class="button"
        aria-disabled={action.pending}
        onClick={() => action.run(load)}
      >
        Show all {Math.ceil(value.bytes / 1000).toLocaleString("en")} kB
      </button>
      <Problem text={action.problem} />
      <div>{show(value.preview)}…</div>
    </>
  );
}
