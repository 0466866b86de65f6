"""Seeded edits, regenerations, retries, queues and empty replies, against a plain list of turns."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from stepwire.wire.events import BUSY
from tests.unit.fold.channel import Channel, history
from tests.unit.fold.folds import prompt_of


@dataclass
class Turn:
    """A question and its runs. Each message's text is its key."""

    question: str
    parent: str | None
    runs: list[str] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    not_taken: str | None = None
    failed: bool = False


class Chat(Channel):
    """Users who name the last message on their screen, and an agent that falls behind them."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.turns = []
        self.prompts = []
        """For each model call: its run, the deliveries until then, and what it should read."""
        self.moves = Counter()
        self._ids = itertools.count()
        self._unstarted, self._queue = [], []
        moves = [self.ask, self.start, self.reply] * 3
        moves += [self.refuse, self.turn_away, self.edit, self.regenerate, self.retry]
        for move in self.random.choices(moves, k=40):
            before = len(self.live)
            move()
            self.moves[move.__name__] += len(self.live) > before

    @property
    def keys(self):
        return [key for turn in self.turns for key in (turn.question, *turn.replies)]

    def new(self, prefix):
        return f"{prefix}{next(self._ids)}"

    def put(self, parent, **place):
        self.turns.append(turn := Turn(self.new("q"), parent))
        self.say(turn.question, turn.question, parent=parent, **place)
        return turn

    def put_last(self):
        return self.put(self.keys[-1] if self.keys else None)

    def open(self, turn, input_id, **place):
        turn.runs.append(run := self.new("r"))
        self.agent("run-start", run, invocation_id=run, input_codec_message_id=input_id, **place)
        return run

    def ask(self):
        self._unstarted.append(self.put_last())

    def refuse(self):
        turn = self.put_last()
        turn.not_taken = "refused"
        self.cancel(input_codec_message_id=turn.question, withdrawn="refused")

    def turn_away(self):
        turn = self.put_last()
        turn.not_taken = "busy"
        run = self.open(turn, turn.question, parent=turn.question)
        self.agent("run-end", run, run_reason="error", error_message=BUSY)

    def start(self):
        if self._unstarted:
            turn = self._unstarted.pop(0)
            self.open(turn, turn.question, parent=turn.question)
            self._queue.append(turn)

    def reply(self):
        if not self._queue:
            return
        turn = self._queue.pop(0)
        run, step = turn.runs[-1], self.new("s")
        start = self.agent("step-start", run, step_id=step)
        attempt = {"step_id": step, "step_start_serial": start["serial"]}
        taken = [each for each in self.turns[: self.turns.index(turn) + 1] if not each.not_taken]
        prompt = [key for each in taken for key in (each.question, *each.replies)]
        self.prompts.append((run, list(self.live), prompt))
        if self.random.random() < 0.6:
            turn.replies.append(key := self.new("a"))
            stream = self.output(run, key, {"kind": "text"}, "", status="streaming", **attempt)
            self.change(stream, key, "complete")
        turn.failed = self.random.random() < 0.5
        ending = self.random.choice(["cancelled", "error"]) if turn.failed else "complete"
        self.agent("step-end", run, step_reason="failed" if turn.failed else "complete", **attempt)
        self.agent("run-end", run, run_reason=ending)

    def go_back_to(self, suits):
        """Once the agent has caught up, pick a turn that `suits` and drop those after it."""
        while self._unstarted or self._queue:
            self.start()
            self.reply()
        if turn := self.random.choice([*filter(suits, self.turns)] or [None]):
            del self.turns[self.turns.index(turn) + 1 :]
        return turn

    def edit(self):
        if turn := self.go_back_to(lambda turn: True):
            self.turns.pop()
            self._unstarted.append(self.put(turn.parent, fork_of=turn.question))

    def regenerate(self):
        if turn := self.go_back_to(lambda turn: turn.runs):
            replaced = (turn.replies or turn.runs)[0]
            turn.runs, turn.not_taken = [], None
            self.ask_again(turn, parent=turn.question, msg_regenerate=replaced)

    def retry(self):
        if turn := self.go_back_to(lambda turn: turn.failed):
            parent = (turn.replies or [turn.question])[-1]
            self.ask_again(turn, parent=parent, retry_of=turn.runs[-1])

    def ask_again(self, turn, **place):
        self.input(key := self.new("g"), {"kind": "regenerate"}, **place)
        turn.replies = []
        self.open(turn, key, **place)
        self._queue.append(turn)


CHATS = [Chat(seed) for seed in range(60)]


def test_the_chats_hold_every_move():
    moves = sum((chat.moves for chat in CHATS), Counter())

    assert len(moves) == 8
    assert min(moves.values()) > 30


def test_each_reply_is_under_its_question_and_later_turns_leave_with_it(language):
    for seed, chat in enumerate(CHATS):
        for deliveries in (chat.live, history(chat.live)):
            summary = language.fold(deliveries)

            assert summary["keys"] == chat.keys, seed
            runs = {run for turn in chat.turns for run in turn.runs}
            assert {run["runId"] for run in summary["runs"]} == runs, seed
            reasons = {turn.question: turn.not_taken for turn in chat.turns if turn.not_taken}
            assert summary["notTaken"] == reasons, seed


def test_a_prompt_holds_the_turns_that_were_taken_in_order():
    for seed, chat in enumerate(CHATS[:30]):
        for run_id, deliveries, expected in chat.prompts:
            assert prompt_of(deliveries, run_id) == expected, (seed, run_id)


def test_a_later_message_that_is_regenerated_twice_stays_replaced(language):
    channel = Channel()
    channel.say("u", "u")
    for run, parent, replaced, keys in [
        ("r1", "u", None, ["a", "b"]),
        ("r2", "a", "b", ["c"]),
        ("r3", "a", "c", ["d"]),
    ]:
        channel.agent("run-start", run, parent=parent, msg_regenerate=replaced)
        for key in keys:
            stream = channel.output(run, key, {"kind": "text"}, "", status="streaming")
            channel.change(stream, key, status="complete")
        channel.agent("run-end", run, run_reason="complete")

    assert language.fold(channel.live)["keys"] == ["u", "a", "d"]
    assert prompt_of(channel.live) == ["u", "a", "d"]
