// What one token costs the TypeScript client, early and late in a conversation.
// Run `make client`, then `node benchmarks/client_fold.mjs`.

import { Viewer } from "../client_js/dist/probe.js";

const LENGTHS = [2, 100, 1000];
const TOKENS = 500;
const ROUNDS = 60;

/** A viewer of a conversation whose last message is still streaming. */
function viewer(messageCount) {
  const view = new Viewer();
  view.repaint();
  let clock = 0;
  const tick = () => String(++clock).padStart(12, "0");
  const deliver = (raw) => view.receive(raw);
  const publish = (name, transport, codec, data) => {
    const clientId = name === "ai-input" ? "alice" : "stepwire-agent";
    const raw = { name, clientId, data, serial: tick(), extras: { ai: { transport, codec } } };
    deliver(raw);
    return raw;
  };

  let stream;
  for (let turn = 0; turn < messageCount / 2; turn++) {
    const step = { "run-id": `r${turn}`, "step-id": "s" };
    const question = { "codec-message-id": `q${turn}`, parent: `a${turn - 1}` };
    if (turn) publish("ai-run-end", { "run-id": `r${turn - 1}` });
    publish("ai-input", question, { kind: "user-message", partType: "text" }, "A question");
    publish("ai-run-start", { ...step, parent: `q${turn}` });
    step["step-start-serial"] = publish("ai-step-start", step).serial;
    const reply = { ...step, "codec-message-id": `a${turn}`, status: "streaming" };
    stream = publish("ai-output", reply, { kind: "text" }, "");
  }
  view.snapshot;
  const token = () => ({ ...stream, action: 5, data: "word ", version: { serial: tick() } });
  return { view, deliver, token };
}

function microsecondsPerToken(messageCount, readsSnapshots) {
  const { view, deliver, token } = viewer(messageCount);
  const tokens = Array.from({ length: TOKENS }, token);
  const start = performance.now();
  for (const raw of tokens) {
    deliver(raw);
    if (readsSnapshots) view.snapshot;
  }
  const elapsed = performance.now() - start;
  const { messages } = view.snapshot;
  if (messages.length !== messageCount || messages.at(-1).parts[1].text.length !== TOKENS * 5) {
    throw new Error("The tokens did not all arrive.");
  }
  return (elapsed * 1000) / TOKENS;
}

// Rounds take turns, so that a busy machine slows every length alike.
const rounds = Array.from({ length: ROUNDS }, () =>
  LENGTHS.map((length) => [false, true].map((reads) => microsecondsPerToken(length, reads))),
);
// Other processes can only add time, so the fastest round is the truest.
const fastest = (row, column) =>
  Number(Math.min(...rounds.map((round) => round[row][column])).toFixed(2));
console.table(
  LENGTHS.map((messages, row) => ({
    messages,
    "apply (µs)": fastest(row, 0),
    "apply and snapshot (µs)": fastest(row, 1),
  })),
);
