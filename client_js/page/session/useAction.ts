import { useState } from "preact/hooks";

export interface Action {
  readonly pending: boolean;
  /** Why the last try failed, as a sentence for the user. */
  readonly problem?: string;
  readonly run: (call: () => unknown) => void;
}

/** Tracks a call to the session, so that no failure goes unseen. */
export function useAction(): Action {
  const [state, setState] = useState<Omit<Action, "run">>({ pending: false });

  async function track(call: () => unknown) {
    setState({ pending: true });
    try {
      await call();
      setState({ pending: false });
    } catch (error) {
      setState({ pending: false, problem: error instanceof Error ? error.message : String(error) });
    }
  }

  return { ...state, run: (call) => void track(call) };
}
