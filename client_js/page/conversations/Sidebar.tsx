import type { Config } from "../config.ts";
import { Icon, IconButton } from "../widgets/Icon.tsx";
import { addressOf } from "./address.ts";
import { forgetConversation, useConversations } from "./store.ts";

interface SidebarProps {
  config: Config;
  current: string;
  onChoose: (name?: string) => void;
}

export function Sidebar({ config, current, onChoose }: SidebarProps) {
  const conversations = useConversations();

  function follow(event: MouseEvent, name: string) {
    if (event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    onChoose(name);
  }

  return (
    <>
      <p class="panel-title brand">
        <img src="icon.svg" alt="" width={24} height={24} />
        stepwire
      </p>
      <button type="button" class="button new" onClick={() => onChoose()}>
        <Icon name="add" /> New conversation
      </button>
      <nav class="conversations" aria-label="Conversations in this browser">
        <ul>
          {conversations.map(({ name, title }) => (
            <li key={name}>
              <a
                href={addressOf(name)}
                dir="auto"
                aria-current={name === current ? "page" : undefined}
                onClick={(event) => follow(event, name)}
              >
                {title}
              </a>
              {name !== current && (
                <IconButton
                  icon="close"
                  label={`Remove “${title}” from this list`}
                  onClick={() => forgetConversation(name)}
                />
              )}
            </li>
          ))}
        </ul>
      </nav>
      <dl class="model">
        <dt>{config.scripted ? "Scripted model" : "Model"}</dt>
        <dd>{config.model}</dd>
      </dl>
    </>
  );
}
