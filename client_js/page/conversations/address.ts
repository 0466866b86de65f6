// The session's name lives in the URL, so a reload, a link or a second tab joins it.

import { useEffect, useState } from "preact/hooks";

export function addressOf(name: string): string {
  return `?${new URLSearchParams({ session: name })}`;
}

/** The current session's name, and a way to go to another one or, by default, a new one. */
export function useSessionName(): [string, (name?: string) => void] {
  const [current, setCurrent] = useState(nameInAddress);
  useEffect(() => {
    const follow = () => setCurrent(nameInAddress());
    addEventListener("popstate", follow);
    return () => removeEventListener("popstate", follow);
  }, []);

  function open(name = newName()) {
    if (name !== current) history.pushState(null, "", addressOf(name));
    setCurrent(name);
  }

  return [current, open];
}

function nameInAddress(): string {
  const name = new URLSearchParams(location.search).get("session")?.trim() || newName();
  history.replaceState(null, "", addressOf(name));
  return name;
}

function newName(): string {
  return crypto.randomUUID();
}
