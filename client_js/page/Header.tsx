import type { Connection } from "../src/index.ts";
import { IconButton } from "./widgets/Icon.tsx";
import type { PanelState } from "./widgets/Panel.tsx";

const CONNECTIONS: Record<Connection, string> = {
  connecting: "Connecting",
  live: "Live",
  reconnecting: "Reconnecting",
  failed: "Disconnected",
  closed: "Disconnected",
};

interface HeaderProps {
  title: string;
  connection: Connection;
  sidebar: PanelState;
  timeline: PanelState;
}

export function Header({ title, connection, sidebar, timeline }: HeaderProps) {
  return (
    <header class="top">
      <IconButton icon="menu" label="Conversations" {...toggling(sidebar)} />
      <h1 dir="auto">{title}</h1>
      <p class={`connection ${connection}`} role="status" aria-label="Connection">
        {CONNECTIONS[connection]}
      </p>
      <IconButton icon="timeline" label="Timeline" {...toggling(timeline)} />
    </header>
  );
}

function toggling(panel: PanelState) {
  return { "aria-expanded": panel.open, onClick: () => panel.setOpen(!panel.open) };
}
