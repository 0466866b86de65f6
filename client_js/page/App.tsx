import { useEffect, useState } from "preact/hooks";

import type { Snapshot } from "../src/index.ts";
import { Chat } from "./chat/Chat.tsx";
import type { Config } from "./config.ts";
import { Sidebar } from "./conversations/Sidebar.tsx";
import { useSessionName } from "./conversations/address.ts";
import { forgetConversation, rememberConversation } from "./conversations/store.ts";
import { Header } from "./Header.tsx";
import { excerpt } from "./session/parts.ts";
import { SessionContext, useSession } from "./session/useSession.ts";
import { Timeline } from "./timeline/Timeline.tsx";
import { Panel, type PanelState, usePanel } from "./widgets/Panel.tsx";

export function App({ config }: { config: Config }) {
  const [name, open] = useSessionName();
  const sidebar = usePanel("56rem");
  const timeline = usePanel("74rem");

  function choose(chosen?: string) {
    if (!sidebar.docked) sidebar.setOpen(false);
    open(chosen);
  }

  return (
    <>
      <Panel label="Conversations" side="start" state={sidebar}>
        <Sidebar config={config} current={name} onChoose={choose} />
      </Panel>
      <Conversation key={name} {...{ name, config, sidebar, timeline }} />
    </>
  );
}

const UNTITLED = "New conversation";

interface ConversationProps {
  name: string;
  config: Config;
  sidebar: PanelState;
  timeline: PanelState;
}

function Conversation({ name, config, sidebar, timeline }: ConversationProps) {
  const [session, snapshot] = useSession(name);
  const title = useTitle(name, snapshot);

  return (
    <SessionContext.Provider value={session}>
      <main>
        <Header {...{ title, sidebar, timeline }} connection={snapshot.connection} />
        <Chat {...{ name, config, snapshot }} />
      </main>
      <Panel label="Timeline" side="end" state={timeline}>
        <Timeline snapshot={snapshot} temporalUi={config.temporalUi} />
      </Panel>
    </SessionContext.Provider>
  );
}

/** Lists the conversation for as long as it has a message, and names it after its first one. */
function useTitle(name: string, { messages, hasOlder, connection, incomplete }: Snapshot): string {
  const [title, setTitle] = useState(UNTITLED);
  const oldestLoaded = messages[0] && excerpt(messages[0]);
  const isEmpty = !oldestLoaded && connection === "live" && !hasOlder && !incomplete;
  useEffect(() => {
    if (oldestLoaded) {
      setTitle(rememberConversation(name, oldestLoaded, { rename: !hasOlder }));
    } else if (isEmpty) {
      forgetConversation(name); // the title of a deleted conversation quotes it
      setTitle(UNTITLED);
    }
  }, [name, oldestLoaded, hasOlder, isEmpty]);
  useEffect(() => {
    document.title = `${title} · stepwire`;
  }, [title]);
  return title;
}
