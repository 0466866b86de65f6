// Folds each line of JSON with the TypeScript client, and answers with a line of its own.

import { createInterface } from "node:readline";

import { Conversation } from "../../client_js/dist/fold/conversation.js";
import { Log } from "../../client_js/dist/session/log.js";
import { View } from "../../client_js/dist/session/view.js";
import { fromAbly } from "../../client_js/dist/wire/message.js";

function summary(conversation) {
  const path = conversation.tree.path();
  const drafts = [...path.values()].flat();
  const runs = [...path.keys()].filter((node) => "status" in node);
  const statuses = (attempts) => attempts.map(({ status }) => status);
  return {
    messages: drafts.map((draft) => draft.message),
    keys: drafts.map((draft) => draft.key),
    runs: runs.map((run) => ({
      runId: run.id,
      status: run.status,
      cancelRequested: run.cancelRequested,
      steps: Object.fromEntries([...run.steps].map(([id, attempts]) => [id, statuses(attempts)])),
    })),
  };
}

function viewOf(log) {
  const view = new View({ log, connection: "live" }, { events: [], awaitingRun: [] });
  view.note();
  return view;
}

const methods = {
  fold(deliveries, agentId) {
    const conversation = new Conversation(agentId);
    const verdicts = deliveries.map((raw) => conversation.apply(fromAbly(raw)).verdict ?? null);
    return { ...summary(conversation), verdicts, settled: conversation.settledSerial };
  },

  /** The snapshot of a viewer that reads one after each delivery, and again after a refold. */
  watch(deliveries) {
    const log = new Log();
    log.prepend({ messages: [], hasOlder: false });
    log.refold();
    const view = viewOf(log);
    let live = view.snapshot;
    for (const raw of deliveries) {
      view.note(log.apply(fromAbly(raw)));
      live = view.snapshot;
    }
    log.refold();
    view.note();
    return { live, keepsIdentity: view.snapshot === live };
  },

  /** For each place at which a newest page can begin, what is painted from that page alone. */
  firstPaints(history) {
    const messages = history.map(fromAbly);
    return messages.map((_, cut) => {
      const log = new Log();
      log.prepend({ messages: messages.slice(cut), hasOlder: cut > 0, beginsWhole: false });
      return log.refold() ? viewOf(log).snapshot : null;
    });
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [method, ...args] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: methods[method](...args) }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.stack }));
  }
}
