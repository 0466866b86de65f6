import { memo } from "preact/compat";

import { isReference, type PendingCall, type Run, type ToolPart } from "../../src/index.ts";
import type { Child } from "../session/children.ts";
import { toolName } from "../session/parts.ts";
import { ChildProgress } from "./Investigation.tsx";
import { Loadable } from "./Stored.tsx";
import { ApprovalForm, ResultForm } from "./ToolForms.tsx";

interface ToolCardProps {
  part: ToolPart;
  run?: Run;
  child?: Child;
}

export const ToolCard = memo(function ToolCard({ part, run, child }: ToolCardProps) {
  const needs = run?.pendingCalls.find((call) => call.toolCallId === part.toolCallId)?.needs;
  const [tone, status] = statusOf(part, run, needs);
  const name = toolName(part);
  const rows: (readonly [string, unknown])[] = [
    [part.preliminary ? "Progress" : "Result", part.output],
    ["Error", part.errorText],
    ["Reason", part.approval?.reason],
  ];
  const input =
    isRecord(part.input) && !isReference(part.input)
      ? Object.entries(part.input)
      : [["input", part.input] as const];
  return (
    <div class={`tool ${tone}`} role="group" aria-label={`Tool ${name}`}>
      <p class="tool-title">
        <code>{name}</code>
        <span class={`status ${tone}`}>{status}</span>
      </p>
      <Values kind="input" rows={input} />
      <Values kind="outcome" rows={rows} />
      {child && <ChildProgress child={child} run={run} />}
      {needs === "approval" && <ApprovalForm toolCallId={part.toolCallId} />}
      {needs === "result" && <ResultForm toolCallId={part.toolCallId} />}
    </div>
  );
});

function statusOf(part: ToolPart, run?: Run, needs?: PendingCall["needs"]): [string, string] {
  if (needs) return ["suspended", needs === "approval" ? "Needs approval" : "Needs a result"];
  if (part.state === "output-error") return ["error", "Failed"];
  if (part.state === "output-denied" || part.approval?.approved === false)
    return ["cancelled", "Denied"];
  if (part.state === "output-available" && !part.preliminary) return ["complete", "Done"];
  if (run?.status !== "active" && run?.status !== "suspended")
    return ["cancelled", "Did not finish"];
  if (part.state === "input-streaming") return ["active", "Preparing"];
  if (run.status === "active") return ["active", "Running"];
  return ["suspended", part.approval?.approved ? "Approved" : "Waiting"];
}

function Values({ kind, rows }: { kind: string; rows: (readonly [string, unknown])[] }) {
  const present = rows.filter(([, value]) => value !== undefined);
  if (present.length === 0) return null;
  return (
    <dl class={`values ${kind}`} tabIndex={0}>
      {present.map(([name, value]) => (
        <div key={name}>
          <dt>{revealed(name)}</dt>
          <dd>
            <Loadable
              value={value}
              show={kind === "input" ? (whole) => revealed(shown(whole)) : shown}
            />
          </dd>
        </div>
      ))}
    </dl>
  );
}

function shown(value: unknown): string {
  if (typeof value === "string") return value;
  const line = JSON.stringify(value);
  return line.length <= 60 ? line : JSON.stringify(value, null, 2);
}

/** Direction overrides could make an argument read as something other than what is approved. */
function revealed(text: string): string {
  return text.replace(
    /[\u202a-\u202e\u2066-\u2069]/g,
    (mark) => `\\u${mark.charCodeAt(0).toString(16)}`,
  );
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
