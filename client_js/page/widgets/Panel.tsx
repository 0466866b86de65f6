import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

import { IconButton } from "./Icon.tsx";

export interface PanelState {
  /** Whether there is room for it beside the chat. If not, it opens over the chat. */
  docked: boolean;
  open: boolean;
  setOpen: (open: boolean) => void;
}

export function usePanel(dockedFrom: string): PanelState {
  const [media] = useState(() => matchMedia(`(min-width: ${dockedFrom})`));
  const [{ docked, open }, setState] = useState({ docked: media.matches, open: media.matches });
  useEffect(() => {
    media.onchange = () => setState({ docked: media.matches, open: media.matches });
  }, [media]);
  return { docked, open, setOpen: (open) => setState({ docked, open }) };
}

interface PanelProps {
  label: string;
  side: "start" | "end";
  state: PanelState;
  children: ComponentChildren;
}

export function Panel({ label, side, state, children }: PanelProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    if (state.open) dialog.current?.showModal();
    else dialog.current?.close();
  }, [state.open, state.docked]);

  if (state.docked) {
    if (!state.open) return null;
    return (
      <aside class={`panel ${side}`} aria-label={label}>
        {children}
      </aside>
    );
  }
  const close = () => state.setOpen(false);
  return (
    <dialog
      ref={dialog}
      class={`drawer ${side}`}
      aria-label={label}
      onClose={close}
      onClick={(event) => {
        if (event.target === dialog.current) close();
      }}
    >
      {state.open && (
        <div class="panel">
          <IconButton icon="close" label="Close" class="icon-button close" onClick={close} />
          {children}
        </div>
      )}
    </dialog>
  );
}
