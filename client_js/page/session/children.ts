import type { Message, Part, Run } from "../../src/index.ts";

/** A sub-agent or a background tool, as its `data-child` part describes it. */
export interface Child {
  readonly name: string;
  readonly session: string;
  readonly status: "running" | "complete" | "stopped" | "cancelled" | "error";
  readonly steps: number;
  readonly latest: string;
}

const STATUSES = {
  running: ["active", "Working"],
  complete: ["complete", "Done"],
  stopped: ["cancelled", "Stopped with findings"],
  cancelled: ["cancelled", "Stopped"],
  error: ["error", "Failed"],
} as const;

/** Children, by the id of the call that started each. */
export function childrenIn(parts: readonly Part[]): Map<string, Child> {
  return new Map(
    parts.flatMap((part) =>
      part.type === "data-child" && "id" in part && part.id ? [[part.id, part.data as Child]] : [],
    ),
  );
}

const known = new WeakMap<readonly Message[], Map<string, Child>>();

export function childrenOf(messages: readonly Message[]): Map<string, Child> {
  const replies = () => messages.flatMap(({ role, parts }) => (role === "assistant" ? parts : []));
  const children = known.get(messages) ?? childrenIn(replies());
  known.set(messages, children);
  return children;
}

/** A run's end cancels its children, and after it their parts can no longer change. */
export function childStatus({ status }: Child, parent?: Run): readonly [string, string] {
  const isOpen = parent?.status === "active" || parent?.status === "suspended";
  return STATUSES[status === "running" && !isOpen ? "cancelled" : status];
}
