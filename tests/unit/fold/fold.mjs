// Folds each line of JSON with the TypeScript client, and answers with a line of its own.

import { createInterface } from "node:readline";

import { summarize, Viewer } from "../../../client_js/dist/probe.js";

const methods = {
  fold: summarize,

  /** The snapshot of a viewer that reads one after each delivery, and again after a refold. */
  watch(deliveries) {
    const viewer = new Viewer();
    viewer.repaint();
    let live = viewer.snapshot;
    for (const raw of deliveries) {
      viewer.receive(raw);
      live = viewer.snapshot;
    }
    viewer.repaint();
    return { live, keepsIdentity: viewer.snapshot === live };
  },

  /** For each place at which a newest page can begin, what is painted from that page alone. */
  firstPaints(history) {
    return history.map((_, cut) => {
      const viewer = new Viewer(history.slice(cut), cut > 0);
      return viewer.repaint() ? viewer.snapshot : null;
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
