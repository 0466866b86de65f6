import type { ComponentChildren } from "preact";

import { Icon } from "./Icon.tsx";

export function Problem({ text, children }: { text?: string; children?: ComponentChildren }) {
  if (!text) return null;
  return (
    <div class="problem">
      <Icon name="alert" />
      <p role="alert">{text}</p>
      {children}
    </div>
  );
}
