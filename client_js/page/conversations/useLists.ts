// The server's lists of the caller's conversations and approvals. It does not announce changes to
// them, so they are read again now and then, and whenever this page knows of a reason.

import { useEffect, useMemo, useState } from "preact/hooks";

import { listSessions, pendingApprovals } from "../../src/index.ts";
import type { PendingApproval, SessionInfo } from "../../src/index.ts";
import { SERVER } from "../session/network.ts";
import { dropBookmarks } from "./bookmarks.ts";

const POLL_MS = 10_000;
const MAX_APPROVALS = 50;

interface Listed {
  /** Newest first. */
  readonly sessions: readonly SessionInfo[];
  readonly hasMore: boolean;
  /** Oldest first. */
  readonly approvals: readonly PendingApproval[];
  readonly hasMoreApprovals: boolean;
}

export interface Lists extends Listed {
  /** Why they could not be read last time. */
  readonly problem?: string;
  readonly refresh: () => void;
  readonly showMore: () => void;
}

const NOTHING: Listed = { sessions: [], hasMore: false, approvals: [], hasMoreApprovals: false };

/** `current` is the open conversation, which is listed however old it is. */
export function useLists(current: string): Lists {
  const [listed, setListed] = useState(NOTHING);
  const [problem, setProblem] = useState<string>();
  const [pages, setPages] = useState(1);
  const [wanted] = useState({ current, pages });
  Object.assign(wanted, { current, pages });

  const refresh = useMemo(
    () =>
      oneAtATime(async () => {
        try {
          const [sessions, approvals] = await Promise.all([readSessions(wanted), readApprovals()]);
          dropBookmarks(sessions.sessions);
          setListed({ ...sessions, ...approvals });
          setProblem(undefined);
        } catch (error) {
          setProblem((error as Error).message);
        }
      }),
    [],
  );

  useEffect(refresh, [current, pages]);
  useEffect(() => {
    const refreshIfSeen = () => document.hidden || refresh();
    setInterval(refreshIfSeen, POLL_MS);
    addEventListener("focus", refreshIfSeen);
    document.addEventListener("visibilitychange", refreshIfSeen);
  }, []);

  return { ...listed, problem, refresh, showMore: () => setPages(pages + 1) };
}

async function readSessions({ current, pages }: { current: string; pages: number }) {
  let page = await listSessions(SERVER);
  const found = [...page.sessions];
  for (let count = 1; count < pages && page.next; count++) {
    page = await listSessions(SERVER, { after: page.next });
    found.push(...page.sessions);
  }
  if (page.next && !found.some(({ name }) => name === current)) {
    // The gateway refuses a prefix that cannot begin a name. The chat then says so.
    const alike = await listSessions(SERVER, { prefix: current }).catch(() => undefined);
    found.push(...(alike?.sessions.filter(({ name }) => name === current) ?? []));
  }
  return { sessions: found, hasMore: !!page.next };
}

async function readApprovals() {
  let page = await pendingApprovals(SERVER, { limit: MAX_APPROVALS });
  const found = [...page.approvals];
  // A page may be short, or empty, though more follow.
  while (page.next && found.length < MAX_APPROVALS) {
    page = await pendingApprovals(SERVER, { limit: MAX_APPROVALS, after: page.next });
    found.push(...page.approvals);
  }
  return { approvals: found, hasMoreApprovals: !!page.next };
}

/** Calls that come while `work` is running have it run once more afterwards. */
function oneAtATime(work: () => Promise<void>): () => void {
  let last = Promise.resolve();
  let isQueued = false;
  return () => {
    if (isQueued) return;
    isQueued = true;
    last = last.then(() => {
      isQueued = false;
      return work();
    });
  };
}
