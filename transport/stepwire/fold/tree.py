"""Branches: which inputs and runs are on show, once edits and regenerations give a choice."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft


@dataclass(slots=True, eq=False)
class Question:
    """A user's message that is not a steer."""

    draft: Draft
    parent: str | None

    @property
    def drafts(self) -> list[Draft]:
        return [self.draft]


Node = Question | Run


class Shown(NamedTuple):
    """A node on the visible path, with those of its messages that were not regenerated."""

    node: Node
    drafts: list[Draft]


class Tree:
    """Nodes in log order. Of each set of siblings, the one with the newest activity is shown."""

    def __init__(self) -> None:
        self.owners: dict[str, Node] = {}
        """The node that holds each message, by the message's wire id."""
        self.siblings: dict[Node, list[Node]] = {}
        self._parents: dict[Node, Node] = {}
        self._replies: dict[str, list[Node]] = {}
        self._selected: list[Node] = []

    def add_question(self, question: Question, edits: str | None) -> None:
        original = self.owners.get(edits or "")
        self._add(question, self.siblings[original] if isinstance(original, Question) else [])
        self.owners[question.draft.key] = question

    def add_run(self, run: Run) -> None:
        self._add(run, self._replies.setdefault(run.parent, []) if run.parent else [])

    def _add(self, node: Node, siblings: list[Node]) -> None:
        siblings.append(node)
        self.siblings[node] = siblings
        if parent := self.owners.get(node.parent or ""):
            self._parents[node] = parent
        self._selected.clear()  # every viewer follows new activity, so that all of them agree

    def select(self, node: Node) -> None:
        """Show `node` in place of its siblings, until the next message."""
        self._selected.append(node)

    def lineage(self, node: Node | None) -> Iterator[Node]:
        """`node`, its parent, and so on up to the root."""
        while node is not None:
            yield node
            node = self._parents.get(node)

    def path(self, through: Node | None = None) -> list[Shown]:
        """The visible nodes in log order: by default the viewer's, or else those around a node."""
        chosen = self._choose([through] if through else self._selected)
        replaced = self._replaced_keys(chosen)
        path: dict[Node, Shown] = {}
        for node in self.siblings:
            parent = self._parents.get(node)
            if node in chosen and node.parent not in replaced and (not parent or parent in path):
                drafts = [draft for draft in node.drafts if draft.key not in replaced]
                path[node] = Shown(node, drafts)
        return list(path.values())

    def _choose(self, preferred: list[Node]) -> set[Node]:
        by_first_sibling: dict[Node, Node] = {}
        visited: set[Node] = set()
        for start in reversed([*self.siblings, *preferred]):
            for node in self.lineage(start):
                if node in visited:
                    break
                visited.add(node)
                by_first_sibling.setdefault(self.siblings[node][0], node)
        return set(by_first_sibling.values())

    def _replaced_keys(self, chosen: set[Node]) -> set[str]:
        """Regenerating a later message of a run replaces that message and the rest of the run."""
        replaced: set[str] = set()
        for node in chosen:
            if isinstance(node, Run) and node.regenerates and node in self._parents:
                keys = [draft.key for draft in self._parents[node].drafts]
                if node.regenerates in keys:
                    replaced.update(keys[keys.index(node.regenerates) :])
        return replaced
