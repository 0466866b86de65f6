/** Turns each new state of a reply into the chunks that take the chat there from the last one. */

import type { UIMessageChunk } from "ai";

import type { Part, TextPart, ToolPart, UIMessage } from "../wire/ui.ts";

type IsForBrowser = (call: ToolPart) => boolean;

export class ChunkWriter {
  /** The parts that the chat has, by model call. The first entry is what precedes any. */
  readonly #sent: Part[][];
  #openText?: { type: TextPart["type"]; id: string; step: number; index: number };
  #isStarted = false;
  #metadata: unknown;
  readonly #handedOver = new Set<string>();

  constructor(
    readonly emit: (chunk: UIMessageChunk) => void,
    alreadyShown: readonly Part[],
  ) {
    this.#sent = bySteps(alreadyShown);
  }

  /** The chat streams one message at a time, so a reply that a steer divides is joined up. */
  write(messages: UIMessage[], isForBrowser: IsForBrowser): void {
    const [first] = messages;
    if (first && !this.#isStarted) {
      this.#isStarted = true;
      this.emit({ type: "start", messageId: first.id });
    }
    const metadata = messages.at(-1)?.metadata;
    if (metadata !== this.#metadata) {
      this.#metadata = metadata;
      this.emit({ type: "message-metadata", messageMetadata: metadata });
    }
    const steps = bySteps(messages.flatMap(({ parts }) => parts));
    for (let step = 0; step < Math.max(steps.length, this.#sent.length); step++) {
      this.#writeStep(step, steps[step] ?? [], isForBrowser);
    }
  }

  finish(last: UIMessageChunk): void {
    this.#endText();
    this.emit(last);
  }

  #writeStep(step: number, parts: Part[], isForBrowser: IsForBrowser): void {
    if (step === this.#sent.length) {
      this.#endText();
      this.emit({ type: "start-step" });
      this.#sent.push([]);
    }
    const sent = this.#sent[step] ?? [];
    const isCurrent = step === this.#sent.length - 1;
    const grows = (index: number) =>
      this.#openText?.step === step && this.#openText.index === index;
    if (isCurrent && !sent.every((old, index) => follows(old, parts[index], grows(index)))) {
      this.emit({ type: "reset-step" });
      this.#openText = undefined;
      sent.length = 0;
    }
    for (const [index, part] of parts.entries()) {
      const old = sent[index];
      // The chat can add to its current step only.
      if (old ? !follows(old, part, grows(index)) : !isCurrent) continue;
      if (!old) this.#endText();
      if ("toolCallId" in part) {
        this.#writeCall(old as ToolPart | undefined, part, isCurrent, isForBrowser(part));
      } else if ("text" in part) {
        this.#writeText(old as TextPart | undefined, part, step, index);
      } else if (!old || ("data" in part && part.id !== undefined && part !== old)) {
        this.emit({ ...part } as UIMessageChunk);
      }
      sent[index] = part;
    }
  }

  #writeText(old: TextPart | undefined, { type, text }: TextPart, step: number, index: number) {
    const id = `${step}.${index}`;
    if (!old) {
      this.#openText = { type, id, step, index };
      this.emit({ type: `${type}-start`, id });
    }
    const delta = text.slice(old?.text.length);
    if (delta) this.emit({ type: `${type}-delta`, id, delta });
  }

  #endText(): void {
    if (this.#openText) this.emit({ type: `${this.#openText.type}-end`, id: this.#openText.id });
    this.#openText = undefined;
  }

  /**
   * A call counts as `providerExecuted` until its run waits for the browser's result, so that
   * `onToolCall` never hears of a server's tool, or of a call that a retry takes back.
   */
  #writeCall(old: ToolPart | undefined, part: ToolPart, isCurrent: boolean, isForBrowser: boolean) {
    const { toolCallId, state, approval, input, output, preliminary, errorText = "" } = part;
    const handsOver = isForBrowser && !this.#handedOver.has(toolCallId);
    if (part === old && !handsOver) return;
    if (handsOver) this.#handedOver.add(toolCallId);
    const call = { toolCallId, providerExecuted: !isForBrowser };
    const toolName = part.toolName ?? part.type.slice("tool-".length);
    const named = { ...call, toolName, title: part.title, dynamic: part.type === "dynamic-tool" };
    if (state === "input-streaming") {
      if (!old) this.emit({ type: "tool-input-start", ...named });
      return;
    }
    if (isCurrent && (!old || old.state === "input-streaming" || state === "input-available")) {
      this.emit({ type: "tool-input-available", ...named, input });
    }
    if (approval?.id) {
      const { id: approvalId, approved, reason } = approval;
      this.emit({ type: "tool-approval-request", toolCallId, approvalId });
      if (approved !== undefined) {
        this.emit({ type: "tool-approval-response", approvalId, approved, reason });
      }
    }
    if (state === "output-available") {
      this.emit({ type: "tool-output-available", ...call, output, preliminary });
    }
    if (state === "output-error") this.emit({ type: "tool-output-error", ...call, errorText });
    if (state === "output-denied") this.emit({ type: "tool-output-denied", toolCallId });
  }
}

function bySteps(parts: readonly Part[]): Part[][] {
  const steps: Part[][] = [[]];
  for (const part of parts) {
    if (part.type === "step-start") steps.push([]);
    else steps.at(-1)?.push(part);
  }
  return steps;
}

/** Whether chunks can turn `old` into `part`, with nothing taken back. */
function follows(old: Part, part: Part | undefined, canGrow: boolean): boolean {
  if (old.type !== part?.type) return false;
  if ("text" in old && "text" in part) {
    return canGrow ? part.text.startsWith(old.text) : part.text === old.text;
  }
  if ("toolCallId" in old && "toolCallId" in part) return old.toolCallId === part.toolCallId;
  return !("url" in old && "url" in part) || old.url === part.url;
}
