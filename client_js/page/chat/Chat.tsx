import type { Snapshot } from "../../src/index.ts";
import type { Config } from "../config.ts";
import { useAction } from "../session/useAction.ts";
import { useCurrentSession } from "../session/useSession.ts";
import { Icon } from "../widgets/Icon.tsx";
import { Problem } from "../widgets/Problem.tsx";
import { Announcer } from "./Announcer.tsx";
import { Composer } from "./Composer.tsx";
import { SessionName } from "./Stored.tsx";
import { Transcript } from "./Transcript.tsx";
import { useScrolling } from "./useScrolling.ts";
import { Suggestions, Welcome } from "./Welcome.tsx";

interface ChatProps {
  name: string;
  config: Config;
  snapshot: Snapshot;
}

export function Chat({ name, config, snapshot }: ChatProps) {
  const { messages, runs, connection, busy } = snapshot;
  const session = useCurrentSession();
  const older = useAction();
  const isEmpty = messages.length === 0 && runs.length === 0;
  const scrolling = useScrolling(messages[0]?.key);

  function loadOlder() {
    scrolling.holdPlace();
    older.run(() => session.loadOlder());
  }

  return (
    <>
      <section class="scroller" ref={scrolling.viewport} aria-label="Messages" tabIndex={0}>
        <div class="column">
          {snapshot.hasOlder && (
            <button
              type="button"
              class="button older"
              aria-disabled={older.pending}
              onClick={loadOlder}
            >
              Load earlier messages
            </button>
          )}
          <Problem text={older.problem} />
          {isEmpty && connection === "live" && <Welcome config={config} />}
          <SessionName.Provider value={name}>
            <Transcript messages={messages} runs={runs} busy={busy} />
          </SessionName.Provider>
        </div>
      </section>
      <div class="dock">
        {scrolling.isAway && (
          <button type="button" class="button latest" onClick={scrolling.follow}>
            <Icon name="down" /> Latest
          </button>
        )}
        {connection === "reconnecting" && (
          <p class="notice">
            The connection dropped. Replies carry on, and this page will catch up.
          </p>
        )}
        {snapshot.incomplete && <p class="notice">Some earlier messages could not be loaded.</p>}
        {connection === "failed" && (
          <Problem text={snapshot.error?.message ?? "The connection failed."}>
            <button type="button" class="button" onClick={() => location.reload()}>
              Reload
            </button>
          </Problem>
        )}
        {config.scripted && !isEmpty && (
          <Suggestions config={config} messages={messages} onSend={scrolling.follow} />
        )}
        <Composer
          name={name}
          canStop={busy || runs.some((run) => run.status === "suspended")}
          isReplying={runs.some((run) => run.status === "active" && !run.cancelRequested)}
          takesSteers={snapshot.capabilities.steer}
          onSend={scrolling.follow}
        />
        <p class="footnote">
          {config.scripted
            ? "The model is scripted, not an AI. Everything else is real."
            : "Enter sends. Shift+Enter starts a new line."}
        </p>
      </div>
      <Announcer snapshot={snapshot} />
    </>
  );
}
