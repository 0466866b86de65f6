"""`on_usage`: telling the app of each model call at least once, always with the same figures.

The activity that made a call tells of it at once. The ledger notes each call and whether it was
told, so that the run's hooks workflow can tell of the rest, from the log where a worker died.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain

from stepwire.failures import report_failure
from stepwire.fold.prompt import chat_messages, prompt_drafts
from stepwire.fold.run import Attempt, Run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Step
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.identity import derive_id, root_session
from stepwire.wire.usage import Usage, usage_key
from stepwire_temporal.models.catalog import cost_of
from stepwire_temporal.models.metering import estimate
from stepwire_temporal.runs.callers import context_of
from stepwire_temporal.runs.functions import call_function
from stepwire_temporal.runs.hooks import OnUsage

USAGE_RECORD = "run.usage"
_MODEL_LABELS = ("model", "findings", "compaction")
_PATIENCE_SECONDS = 5
"""How long an activity waits for the hook, before it leaves that to the hooks workflow."""


class UsageLog:
    """One run's usage records. A child's are in its root session, to be erased with it."""

    def __init__(self, feed: SavedFeed, run: Run) -> None:
        self._feed = feed
        self._run = run
        self._records = feed.ledger.records
        self._place = (root_session(feed.name), USAGE_RECORD)
        self._owner = derive_id(feed.name, run.first_id)

    async def note(self, key: str, usage: Usage | None) -> Usage | None:
        """Store a call's usage, or that an attempt made none. Returns what is yet to be told."""
        if usage and not (usage.model or usage.input_tokens or usage.output_tokens):
            usage = None  # how an adapter says that a model's step called no model
        if usage and usage.cost is None:
            usage = replace(usage, cost=cost_of(usage))
        value = asdict(usage) if usage else None
        record = await self._records.put_if_absent(*self._place, key, value, owner=self._owner)
        return Usage(**record.value) if record.value else None

    async def tell(self, usage: Usage, on_usage: OnUsage) -> None:
        await call_function(on_usage, await context_of(self._feed, self._run), usage)
        await self._records.put(*self._place, usage.key, None, owner=self._owner)

    async def untold(self) -> list[Usage]:
        """All that the hook is owed for the attempts that are over."""
        records = await self._records.owned_by(self._owner, USAGE_RECORD)
        owed = [Usage(**record.value) for record in reversed(records) if record.value]
        async for usage in self._in_log(known={record.key for record in records}):
            if noted := await self.note(usage.key, usage):
                owed.append(noted)
        return owed

    async def estimate_silent(self, attempt: Attempt, *, was_killed: bool) -> Usage | None:
        """For an attempt that counted no call: an estimate, if the log shows that it made one."""
        run, start = self._run, attempt.start
        is_complete = attempt.end is not None and attempt.end.reason == "complete"
        # Of complete steps, only the loop's is sure to be a model's: its adapter gave no counts.
        if start.seal or start.call_id or (is_complete and start.label != "model"):
            return None
        ends = [each.end for each in run.steps[start.step_id] if each.end and each.end.usage]
        size = run.streamed_size(attempt)
        may_have_called = was_killed and not is_complete and (ends or start.label in _MODEL_LABELS)
        if not (size or may_have_called):
            return None
        # Another attempt at the step had the same prompt.
        read = (ends[0].usage or {}).get("inputTokens", 0) if ends else 0
        ends += filter(None, (tries[-1].end for tries in run.steps.values()))
        model = next((end.model for end in ends if end.model), "")
        read = read or await self._estimate_prompt()
        return estimate(Usage(model, read, key=self.first_key(attempt)), (), size)

    async def _estimate_prompt(self) -> int:
        """The tokens of an earlier run's last model call, and an estimate of what has followed."""
        while True:
            tree = self._feed.conversation.tree
            drafts, counted, start = prompt_drafts(tree, self._run), 0, 0
            for index, draft in enumerate(drafts, 1):
                owner = tree.owners.get(draft.key)
                if not isinstance(owner, Run) or owner is self._run:
                    continue
                if tokens := _tokens_of_last_call(owner):
                    counted, start = tokens, index
            if counted or self._feed.is_whole:
                return counted + estimate(Usage(""), chat_messages(drafts[start:]), 0).input_tokens
            await self._feed.recall_more()

    def first_key(self, attempt: Attempt) -> str:
        return usage_key(self._feed.name, attempt.start.serial, 0)

    async def _in_log(self, known: set[str]) -> AsyncIterator[Usage]:
        for attempt in [*chain.from_iterable(self._run.work_steps.values())]:
            key, end = self.first_key(attempt), attempt.end
            if key in known or attempt.status == "active":
                continue
            if end and end.usage:
                yield replace(Usage.of(end.usage, end.model or ""), key=key)
            elif usage := await self.estimate_silent(attempt, was_killed=True):
                yield usage


def tokens_used(attempts: Iterable[Attempt]) -> int:
    """The input and output tokens that these attempts counted."""
    usages = (each.end.usage for each in attempts if each.end and each.end.usage)
    return sum(each.get("inputTokens", 0) + each.get("outputTokens", 0) for each in usages)


def _tokens_of_last_call(run: Run) -> int:
    attempts = (tries[-1] for tries in run.steps.values())
    calls = [each for each in attempts if each.start.label == "model" and not each.start.call_id]
    return tokens_used(calls[-1:])


class Meter:
    """Tells the hook of the model calls that one attempt at an activity makes."""

    def __init__(self, run: AgentRun, on_usage: OnUsage) -> None:
        self.steps: list[Step] = []
        self._run = run
        self._on_usage = on_usage
        self._seen: set[str] = set()

    async def report(self) -> None:
        """Tell of each new call. A failure is only logged, since a retry would call the model."""
        new = [each for step in self.steps for each in step.usages if each.key not in self._seen]
        self._seen.update(usage.key for usage in new)
        ended = [step for step in self.steps if step.has_ended]
        self.steps = [step for step in self.steps if not step.has_ended]
        try:
            log = UsageLog(self._run.feed, self._run.record)
            due: dict[str, Usage | None] = {usage.key: usage for usage in new}
            for attempt in [*self._silent_attempts(ended)]:
                usage = await log.estimate_silent(attempt, was_killed=False)
                if usage or attempt.status != "complete":  # which would pass for a killed one
                    due[log.first_key(attempt)] = usage
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for usage in filter(None, [await log.note(*each) for each in due.items()]):
                    await log.tell(usage, self._on_usage)
        except Exception as error:
            report_failure(error, what="on_usage, which will be called again,")

    def _silent_attempts(self, steps: list[Step]) -> Iterator[Attempt]:
        for step in steps:
            if not (step.usages or step.opening.call_id):
                tries = self._run.record.steps.get(step.id, ())
                yield from (each for each in tries if each.start.serial == step.opening.serial)
