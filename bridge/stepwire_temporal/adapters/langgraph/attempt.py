"""One attempt at a graph's activity: it runs a driver, and stores and shows what that reports."""

import logging
from contextlib import aclosing, suppress
from itertools import count
from typing import Any, cast

from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import InvalidInput, Refused, RunCancelled
from stepwire.failures import RemoteError, report_failure
from stepwire.fold.parts import tool_name
from stepwire.fold.run import Run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Step
from stepwire.sessions.feeds.files import resolve_value
from stepwire.wire import events
from stepwire.wire.chunks import Chunk
from stepwire.wire.events import StepEnd, StepReason
from stepwire.wire.identity import may
from stepwire_temporal.adapters.langgraph import thread
from stepwire_temporal.adapters.langgraph.driver.protocol import (
    Answer,
    Driver,
    End,
    Failure,
    Handled,
    Interrupt,
    Output,
    Request,
    Save,
    State,
)
from stepwire_temporal.adapters.langgraph.store import (
    Checkpoints,
    Head,
    read_heads,
    read_state,
    read_stateful,
)
from stepwire_temporal.adapters.langgraph.workflow import POLICY, RUN, GraphPolicy
from stepwire_temporal.runs.activity import current_run
from stepwire_temporal.runs.payloads import attempt_rank

log = logging.getLogger(__name__)

_BREAKPOINT = "breakpoint"
_CANNOT_REWIND = (
    "This graph keeps only its latest state, so it cannot go back to this point. Return to the "
    "version that you came from, or run the graph with keep_history=True."
)
_NEEDS_SANDBOX = "This thread was written in the sandbox, so it needs a worker with --sandbox."


class TaskSteps:
    """`main` is the activity's own step, which every retry takes over before it does anything."""

    def __init__(self, run: AgentRun, main: Step, rank: str) -> None:
        self._run = run
        self._main = main
        self._ranks = (f"{rank}.{number:06d}" for number in count())
        self._open: dict[str, Step] = {}

    def step_id(self, task: str) -> str:
        return f"{self._run.invocation_id}-{task}"

    async def tidy(self, saved_step: str | None) -> None:
        """Withdraw what earlier attempts showed and did not save."""
        run = self._run
        for step_id, (*_, attempt) in list(run.record.steps.items()):
            start = attempt.start
            is_ours = step_id.startswith(self.step_id("")) and step_id != self._main.id
            if not is_ours or attempt.status == "complete":
                continue
            if step_id != saved_step:
                # It stays open for the task's next try.
                task = step_id.removeprefix(self.step_id(""))
                await self.show(task, start.label or "", None)
            elif attempt.status == "active":
                end = run.event(StepEnd, step_id=step_id, start_serial=start.serial)
                await run.feed.publish(end)

    async def show(self, task: str, node: str, chunk: dict[str, Any] | None) -> None:
        """Publish a task's chunk or, with None, start its step again."""
        if chunk is None or task not in self._open:
            await self._start(task, node)
        if chunk is not None:
            self._open[task].write(cast(Chunk, chunk))

    def flash(self, data: Any) -> None:
        """Pass a custom event to live viewers."""
        try:
            self._main.write({"type": "data-custom", "data": data, "transient": True})
        except InvalidInput as error:
            log.warning("A graph's custom event was dropped: %s", error)

    async def flush(self, task: str) -> None:
        """Wait until all that a task has shown is stored."""
        if step := self._open.get(task):
            await step.pipe(())

    async def finish(self, task: str) -> None:
        if step := self._open.pop(task, None):
            await step.end()

    async def close(self, reason: StepReason | None, spare: str | None = None) -> None:
        """End the steps that are still open. That of `spare` is left to the retry."""
        for task in list(self._open):
            step = self._open.pop(task)
            if step.id == spare:
                step.abort_signal.abort("failed")
            with suppress(Refused):
                await step.end(reason)

    async def _start(self, task: str, node: str) -> None:
        if earlier := self._open.pop(task, None):
            earlier.abort_signal.abort("superseded")
            await earlier.end("failed")
        self._check()
        step = self._run.create_step(self.step_id(task), rank=next(self._ranks), label=node)
        await step.start()
        self._open[task] = step
        self._check()  # a takeover that came first in the log has been seen by now

    def _check(self) -> None:
        if self._main.abort_signal.aborted:
            self._run.check()
            raise Refused("A later attempt has taken over this step.")


class GraphActivities:
    def __init__(
        self, driver: Driver, policy: GraphPolicy, keep_history: bool, is_guest: bool
    ) -> None:
        self._driver = driver
        self._policy = policy
        self._keep_history = keep_history
        self._is_guest = is_guest

    @activity.defn(name=POLICY)
    async def policy(self, _: None) -> GraphPolicy:
        return self._policy

    @activity.defn(name=RUN)
    async def run(self) -> None:
        async with current_run() as run, run.step(label="graph") as step:
            if not step.finished:
                await _Attempt(run, step, self._keep_history, self._is_guest).drive(self._driver)


class _Attempt:
    def __init__(self, run: AgentRun, main: Step, keep_history: bool, is_guest: bool) -> None:
        info = activity.info()
        rank = attempt_rank(info.current_attempt_scheduled_time, info.attempt)
        self._run = run
        self._main = main
        self._keep_history = keep_history
        self._is_guest = is_guest
        self._feed = run.feed
        self._retried = thread.tries_of(run.feed.conversation, run.record)[:-1]
        self._calls_shown: set[str] = set()
        self._screen = TaskSteps(run, main, rank)
        self._records = run.feed.ledger.records
        # Runs take turns in the order of their starts, which no worker's clock can disturb.
        turn = f"{run.record.openings[0].serial} {len(run.record.openings):06d}"
        self._store = Checkpoints(self._records, self._feed.name, f"{turn} {rank}", keep_history)

    async def drive(self, driver: Driver) -> None:
        await self._store.claim()
        request = await self._request()
        head = self._store.head
        try:
            await self._screen.tidy(head.last_step)
            if head.rested_in != self._run.invocation_id:
                await self._follow(driver, request)
        except BaseException:
            stopped = self._main.abort_signal.reason == "cancelled"
            await self._screen.close("cancelled" if stopped else "failed", spare=head.last_step)
            raise
        await self._screen.close(None)
        for interrupt in head.interrupts:
            self._main.write(_card(self._run.invocation_id, interrupt))

    async def _request(self) -> Request:
        conversation, record = self._feed.conversation, self._run.record
        earlier = conversation.tree.runs_before(record)
        heads = await read_heads(self._records, self._feed.name)
        if not self._is_guest and any(head.by_guest for head in heads.values()):
            raise ApplicationError(_NEEDS_SANDBOX, type="Sandbox", non_retryable=True)
        own = heads.get(thread.key_of(record))
        base = own or thread.base_head(conversation, earlier, heads)
        asked = await thread.request_of(self._feed, record)
        outdated = await self._outdated(heads, conversation.tree.runs(through=record))
        records = await self._store.load(thread.key_of(record), base, outdated)
        self._store.head.by_guest = self._is_guest
        retried = next((t for t in self._retried if base and thread.key_of(t) == base.run), None)
        if base and retried:
            await self._carry_on(retried, base)
        return Request(
            thread_id=self._feed.name,
            invocation_id=self._run.invocation_id,
            caller=self._run.caller,
            records=records,
            input=None if own or retried else await self._input(earlier, base, asked.get("input")),
            answers=await self._answers(own) if own else [],
            config=thread.safe_config(asked.get("config")),
            context=asked.get("context"),
        )

    async def _carry_on(self, retried: Run, base: Head) -> None:
        """Make this run a retry that starts where `retried` had got to."""
        head = self._store.head
        head.serial = base.serial
        self._store.add({}, await read_state(self._records, self._feed.name, base))
        await self._keep_at_breakpoint(retried, base)

    async def _keep_at_breakpoint(self, run: Run, head: Head) -> None:
        """To carry on is to pass a breakpoint, so one that nobody has passed is shown again."""
        for interrupt in head.interrupts:
            card_id = _card_id(head.rested_in, interrupt)
            if interrupt["id"] == _BREAKPOINT and not _is_answered(run, card_id):
                own = self._store.head
                own.rested_in, own.interrupts = self._run.invocation_id, head.interrupts
                await self._store.save()

    async def _outdated(self, heads: dict[str, Head], path: list[Run]) -> list[Head]:
        """The end of another branch stays if the screen could not bring its state back."""
        if self._keep_history:
            return []
        runs = self._feed.conversation.runs_by_id
        kept = {key for key in heads if key in runs and runs[key] not in path}
        if kept:
            kept &= await read_stateful(self._records, self._feed.name)
        kept.add(thread.key_of(self._run.record))
        return [head for key, head in heads.items() if key not in kept]

    async def _input(self, earlier: list[Run], base: Head | None, given: Any) -> Any:
        feed, session, record = self._feed, self._feed.name, self._run.record
        state = await read_state(self._records, session, base)
        if earlier and not base:
            # The screen can stand in for a state that was pruned only if messages are all of it.
            stateful = await read_stateful(self._records, session)
            if not stateful.isdisjoint(map(thread.key_of, earlier)):
                raise InvalidInput(_CANNOT_REWIND)
        question = await thread.question_of(feed, record)
        if given is None or question or (isinstance(given, dict) and _has_messages(state)):
            unsaved = await thread.unsaved_messages(feed, earlier, base, state, record)
            messages = thread.with_real_results(unsaved if self._retried else unsaved + question)
            if given is None or messages:
                return (given or {}) | {"messages": messages}
        return given

    async def _answers(self, head: Head) -> list[Answer]:
        record = self._run.record
        if head.rested_in in (None, self._run.invocation_id):
            return []
        answers = []
        for interrupt in head.interrupts:
            card_id = _card_id(head.rested_in, interrupt)
            part = record.transcript.calls[card_id].part
            if part["state"] != "output-available":
                raise RunCancelled("The interrupt was declined.")
            if interrupt["id"] != _BREAKPOINT and _is_answered(record, card_id):
                value = await resolve_value(self._feed, part.get("output"))
                answers.append(Answer(interrupt=interrupt, value=value))
        await self._keep_at_breakpoint(record, head)
        return answers

    async def _follow(self, driver: Driver, request: Request) -> None:
        async with aclosing(driver(request)) as stream:
            async for event in stream:
                if event["type"] == "output":
                    await self._show(event)
                elif event["type"] == "custom":
                    self._screen.flash(event["data"])
                elif event["type"] == "save":
                    await self._save(event)
                elif event["type"] == "handled":
                    self._log(event)
                elif event["type"] == "failure":
                    raise _as_error(event)
                else:
                    return await self._rest(event)
        raise ApplicationError("The graph ended without a result.")

    async def _show(self, output: Output) -> None:
        """A retry shows an earlier try's call again, so that its result has a call to go with."""
        task, node, chunk = output["task"], output["node"], output["chunk"]
        if self._retried and chunk and (call_id := chunk.get("toolCallId")):
            is_result = chunk["type"] != "tool-input-available"
            is_here = call_id in self._calls_shown or call_id in self._run.record.transcript.calls
            if is_result and not is_here and (slot := thread.call_in(self._retried, call_id)):
                given = await resolve_value(self._feed, slot.part.get("input"))
                call = {"toolCallId": call_id, "toolName": tool_name(slot.part), "input": given}
                call |= {"type": "tool-input-available", "providerExecuted": True}
                await self._screen.show(task, node, call)
            self._calls_shown.add(call_id)
        await self._screen.show(task, node, chunk)

    def _log(self, handled: Handled) -> None:
        report_failure(
            RemoteError(handled["error_type"], handled["traceback"]),
            session=self._feed.name,
            run_id=self._run.record.id,
            what="A part of the graph",
            reference=handled["reference"],
        )

    async def _save(self, save: Save) -> None:
        """Show, then save, then end the step. A retry can mend a crash at either seam."""
        head, task = self._store.head, save["task"]
        if task:
            await self._screen.flush(task)
            head.last_step = self._screen.step_id(task)
        if self._main.abort_signal.aborted:
            self._run.check()
        if save["state"]:
            head.serial = self._feed.conversation.state.last_serial
        self._store.add(save["changes"], save["state"])
        if not save["hold"]:
            await self._store.save()
        if task:
            await self._screen.finish(task)

    async def _rest(self, end: End) -> None:
        head, waiting = self._store.head, end["state"]["next"]
        head.rested_in, head.interrupts = self._run.invocation_id, end["interrupts"]
        if waiting and not head.interrupts:
            head.interrupts = [Interrupt(id=_BREAKPOINT, value={"next": waiting}, fingerprint="")]
        self._store.add_result(end["state"]["values"])
        await self._store.save()


def _has_messages(state: State | None) -> bool:
    values = state["values"] if state else None
    return isinstance(values, dict) and isinstance(values.get("messages"), list)


def _is_answered(run: Run, card_id: str) -> bool:
    """By a caller who may approve. The fold does not see to that for a card of format 1."""
    return any(
        entry.decision == "result" and may(entry.sender, "approve")
        for entry in run.transcript.entries
        if isinstance(entry, events.Answer) and entry.call_id == card_id
    )


def _card_id(invocation_id: str | None, interrupt: Interrupt) -> str:
    return f"{thread.CARD_PREFIX}{interrupt['id']}-{invocation_id}"


def _card(invocation_id: str, interrupt: Interrupt) -> Chunk:
    """An interrupt as a call to a browser tool, which every client knows how to answer."""
    shown = {key: value for key, value in interrupt.items() if key in ("value", "response_schema")}
    return {
        "type": "tool-input-available",
        "toolCallId": _card_id(invocation_id, interrupt),
        "toolName": _BREAKPOINT if interrupt["id"] == _BREAKPOINT else "interrupt",
        "input": shown,
        "clientExecuted": True,
        "approverOnly": True,
    }


def _as_error(failure: Failure) -> RemoteError:
    kind, trace = failure["error_type"], failure["traceback"]
    return RemoteError(kind, trace, shown=failure["shown"], final=failure["final"])
