/** Branches: which inputs and runs are on show, once edits and regenerations give a choice. */

import type { UserPart } from "../wire/events.ts";
import { Run } from "./run.ts";
import { Draft } from "./transcript.ts";

/** A user's message that is not a steer. */
export interface Question {
  readonly id: string;
  readonly parent: string | undefined;
  readonly drafts: [Draft];
}

export type Node = Question | Run;

/** Nodes in log order. Of each set of siblings, the one with the newest activity is shown. */
export class Tree {
  /** The node that holds each message, by the message's wire id. */
  readonly owners = new Map<string | undefined, Node>();
  readonly siblings = new Map<Node, Node[]>();
  /** Nodes to show in place of their siblings, until the next message. */
  selected: Node[] = [];
  readonly #parents = new Map<Node, Node | undefined>();
  readonly #replies = new Map<string | undefined, Node[]>();

  /** Adds a part to its question, which its first part brings about. */
  addPart({ messageId: id, uiId, parent, forkOf, part }: UserPart): void {
    let question = this.#question(id);
    if (!question) {
      const original = this.#question(forkOf);
      question = { id, parent, drafts: [new Draft(id, uiId, "user")] };
      this.#add(question, original && this.siblings.get(original));
      this.owners.set(id, question);
    }
    question.drafts[0].parts.push(part);
  }

  #question(key: string | undefined): Question | undefined {
    const owner = this.owners.get(key);
    return owner instanceof Run ? undefined : owner;
  }

  addRun(run: Run): void {
    const siblings = this.#replies.get(run.parent) ?? [];
    if (run.parent) this.#replies.set(run.parent, siblings);
    this.#add(run, siblings);
  }

  #add(node: Node, siblings: Node[] = []): void {
    siblings.push(node);
    this.siblings.set(node, siblings);
    this.#parents.set(node, this.owners.get(node.parent));
    this.selected = []; // every viewer follows new activity, so that all of them agree
  }

  /** The visible nodes in log order, with those of their messages that were not regenerated. */
  path(): Map<Node, Draft[]> {
    const chosen = this.#choose();
    const replaced = this.#replacedKeys(chosen);
    const path = new Map<Node, Draft[]>();
    for (const [node, parent] of this.#parents) {
      if (chosen.has(node) && !replaced.has(node.parent) && (!parent || path.has(parent))) {
        const drafts = node.drafts.filter((draft) => !replaced.has(draft.key));
        path.set(node, drafts);
      }
    }
    return path;
  }

  #choose(): Set<Node> {
    const choices = new Map<Node[] | undefined, Node>();
    const visited = new Set<Node>();
    for (const start of [...this.siblings.keys(), ...this.selected].reverse()) {
      let node: Node | undefined = start;
      for (; node && !visited.has(node); node = this.#parents.get(node)) {
        visited.add(node);
        const siblings = this.siblings.get(node);
        if (!choices.has(siblings)) choices.set(siblings, node);
      }
    }
    return new Set(choices.values());
  }

  /** Regenerating a later message of a run replaces that message and the rest of the run. */
  #replacedKeys(chosen: Set<Node>): Set<string | undefined> {
    const replaced = [...chosen].flatMap((node) => {
      const regenerates = node instanceof Run && node.first.regenerates;
      if (!regenerates) return [];
      const keys = this.#parents.get(node)?.drafts.map((draft) => draft.key) ?? [];
      return keys.includes(regenerates) ? keys.slice(keys.indexOf(regenerates)) : [];
    });
    return new Set(replaced);
  }
}
