"""Children: sub-agents and background tools, each in a workflow and a session of its own.

A child's status is a part in its parent's log, so it outlasts continue-as-new and suspension. The
parent's activities start children and read their outcomes, and a supervisor follows each one.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import dropwhile
from typing import Any, Literal

import orjson
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import Refused
from stepwire.fold.parts import tool_name
from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft
from stepwire.media import Media
from stepwire.sessions.agent.loading import load_prompt
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import ToolCall
from stepwire.sessions.feeds.saved_feed import SavedFeed, resolve_value
from stepwire.wire.events import Output
from stepwire.wire.identity import child_run_id, child_session
from stepwire.wire.message import json_text
from stepwire_temporal.loop import child_calls, payloads
from stepwire_temporal.loop.adapter import LoopAgent
from stepwire_temporal.loop.payloads import Admission, AgentInput
from stepwire_temporal.loop.requests import MAX_TEXT_LENGTH, post_once
from stepwire_temporal.runs.activity import (
    ActivityRun,
    current_run,
    open_session,
    screened_run,
    worker_runtime,
)
from stepwire_temporal.runs.recovery import ending_of, recover_run, wait_recovering
from stepwire_temporal.runs.starter import WorkflowStarter

ASSIGNMENT_RECORD = "child.assignment"
ONLY_CALL = "call"
"""The id of the call in a background tool's child."""

_CHILD_PART = "data-child"

Status = Literal["running", "complete", "stopped", "cancelled", "error"]

_STARTED = (
    "It is running in the background. Its result will arrive as a message. Carry on with other "
    "work, or end your reply to wait for it."
)


@dataclass(frozen=True)
class ChildStatus:
    """A `data-child` part. It stands in the message of its call, and has that call's id."""

    name: str
    """What the parent's model calls the child."""
    session: str
    background: bool
    status: Status = "running"
    steps: int = 0
    latest: str = ""
    """The label of the child's newest step or, if it failed, why."""
    waiting: str | None = None
    """While the child is suspended, the id of its last invocation."""

    @property
    def report_id(self) -> str:
        return f"{child_run_id(self.session)}-report"


def children_of(run: Run) -> dict[str, ChildStatus]:
    """Each child, by the id of the call that started it."""
    return _children_in(run.transcript.drafts.values())


def _children_in(drafts: Iterable[Draft]) -> dict[str, ChildStatus]:
    return {
        slot.part["id"]: ChildStatus(**slot.part["data"])
        for draft in drafts
        if draft.role == "assistant"
        for slot in draft.slots
        if slot.part["type"] == _CHILD_PART
    }


def unreported(run: AgentRun) -> dict[str, ChildStatus]:
    """The children whose outcome the parent's model has not been given."""
    calls = run.open_state.calls if run.open_state else {}
    shown = {draft.id for draft in run.record.drafts}  # not their keys, which a fork changes
    return {
        call_id: child
        for call_id, child in children_of(run.record).items()
        if child.report_id not in shown
        and call_id in calls
        and (child.background or not calls[call_id].result_by)
    }


def _left_unreported(run: AgentRun) -> list[ChildStatus]:
    """Background children of earlier runs that ended too soon to give the model their outcomes."""
    path = run.feed.conversation.tree.path(through=run.record)
    left: list[ChildStatus] = []
    shown: list[str] = []
    for record, drafts in dropwhile(lambda each: each.node is not run.record, reversed(path)):
        if not isinstance(record, Run):
            continue
        if record.status == "complete" and len(drafts) == len(record.drafts):
            break  # it read every report, and no regeneration has cut one away
        shown += (draft.id for draft in drafts)
        if record.end:
            left[:0] = (
                child
                for child in _children_in(drafts).values()
                if child.background and not any(key.startswith(child.report_id) for key in shown)
            )
    return left


def progress_of(child: ChildStatus, feed: SavedFeed) -> ChildStatus:
    """A child's status, brought up to date from the child's own session."""
    if (run := feed.conversation.runs_by_id.get(child_run_id(feed.name))) is None:
        return child
    steps = list(run.work_steps.values())
    label = steps[-1][0].start.label if steps else None
    waiting = run.invocation_id if run.status == "suspended" else None
    child = replace(child, steps=len(steps), latest=run.error or label or "", waiting=waiting)
    if run.end is None:
        return child
    return replace(child, status="stopped" if run.stopping else run.end.reason)


async def show_status(run: AgentRun, call_id: str, child: ChildStatus) -> None:
    """Publish a child's status, outside any step: a child outlives the step that started it."""
    output = run.event(
        Output,
        message_id=run.record.transcript.calls[call_id].draft.key,
        codec={"kind": _CHILD_PART, "id": call_id, "toolCallId": call_id},
        data={name: value for name, value in asdict(child).items() if value is not None},
    )
    await run.feed.publish(output)


async def _outcome_of(child: ChildStatus) -> str:
    """What came of a child that has ended, or whose parent has, for the parent's model."""
    if child.status == "error":
        return f"It failed: {child.latest}"
    async with open_session(child.session) as feed:
        run = feed.conversation.runs_by_id.get(child_run_id(child.session))
        if run and run.end and run.stopping:
            return f"It was stopped. {run.stop_reason}\n\n{run.findings or ''}".strip()
        if run and run.error:
            return f"It failed: {run.error}"
        if run is None or run.status != "complete":
            return "It was cancelled."
        if run.output is not None:
            return json_text(await resolve_value(feed, run.output))
        text_only = Media(types=frozenset())
        messages, _ = await load_prompt(feed, run.drafts, text_only)
    said = [message["content"] for message in messages if message["role"] != "user"]
    return (said[-1] if said else None) or "It gave no answer."


def supervisor_id(session_name: str) -> str:
    return f"{child_run_id(session_name)}-tether"


@activity.defn(name=payloads.RESERVE_CHILDREN)
async def reserve_children(admission: Admission) -> dict[str, str]:
    """Show a child for each call, up to the limit. Returns their sessions, by call id."""
    async with screened_run() as run:
        run.check()
        await run.refresh()  # an earlier attempt may have been at work
        known = children_of(run.record)
        for call in admission.calls:
            running = sum(child.status == "running" for child in known.values())
            if call.id not in known and running < admission.max_children:
                known[call.id] = child = ChildStatus(
                    f"{call.name}-{len(known) + 1}",
                    child_session(run.session_name, run.record.openings[0].run_id, call.id),
                    background=call.name in admission.background,
                )
                await show_status(run, call.id, child)
        return {call.id: known[call.id].session for call in admission.calls if call.id in known}


@activity.defn(name=payloads.AWAIT_CHILD)
async def await_child(call: ToolCall) -> bool:
    """The step of a call that starts a child. Returns True if the child needs an answer first.

    It is always safe to repeat.
    """
    async with screened_run() as run, run.step(label=call.name, call_id=call.id) as step:
        await run.refresh()
        if (child := children_of(run.record).get(call.id)) is None:
            problem = "Too many children are running. Wait for one to finish, or stop one."
            raise ApplicationError(problem, non_retryable=True)
        output: object = {"child": child.name, "status": _STARTED}
        if not child.background:
            await wait_on_children(run, lambda: _has_news(run, children_of(run.record)[call.id]))
            run.check()  # after an abort, the child's words so far are no result
            child = children_of(run.record)[call.id]
            if child.status == "running":
                return True
            output = await _outcome_of(child)
            if child.status == "error":
                raise ApplicationError(output, non_retryable=True)
        step.write({"type": "tool-output-available", "toolCallId": call.id, "output": output})
    return False


def _has_news(run: AgentRun, child: ChildStatus) -> bool:
    """Whether a child has ended, or waits on calls that the parent does not show yet."""
    is_asking = child.waiting is not None and not child_calls.was_asked(run.record, child.waiting)
    return is_asking or child.status != "running"


@activity.defn(name=payloads.AWAIT_ANY_CHILD)
async def await_any_child() -> None:
    """The model has nothing to do until a child ends or asks, or somebody steers."""
    async with screened_run() as run:

        def has_news() -> bool:
            news = [_has_news(run, child) for child in unreported(run).values()]
            return any(news) or not news or bool(run.record.transcript.pending_steers)

        await wait_on_children(run, has_news)
        run.check()


@activity.defn(name=payloads.PUBLISH_CALL)
async def publish_call(name: str) -> ToolCall:
    """In a background tool's child: make the call that a model would have made."""
    call = ToolCall(ONLY_CALL, name)
    async with current_run() as run, run.step(label="start", calls_model=False) as step:
        arguments = await run.resolve(orjson.loads(step.messages[0]["content"]))
        await step.send(
            {
                "type": "tool-input-available",
                "toolCallId": call.id,
                "toolName": name,
                "input": arguments,
            }
        )
    return call


@activity.defn(name=payloads.SAVE_ASSIGNMENT)
async def save_assignment(assignment: AgentInput) -> None:
    """As a child suspends. Whoever resumes it knows only its session, as for any run."""
    value = {"assignment": asdict(assignment), "at": time.time()}
    await worker_runtime().ledger.records.put(assignment.session_name, ASSIGNMENT_RECORD, "", value)


@activity.defn(name=payloads.LOAD_ASSIGNMENT)
async def load_assignment(session_name: str) -> dict[str, Any]:
    """The child's `AgentInput`. The time that it waited is not taken from its budget."""
    if (
        record := await worker_runtime().ledger.records.get(session_name, ASSIGNMENT_RECORD, "")
    ) is None:
        raise ApplicationError("The ledger has no record of this child.", non_retryable=True)
    assignment: dict[str, Any] = record.value["assignment"]
    if assignment["allowance"]["deadline"]:
        assignment["allowance"]["deadline"] += time.time() - record.value["at"]
    return assignment


async def resume_children(agent: LoopAgent, run: ActivityRun) -> None:
    """Pass answers on to the children that wait for them, and show what came of earlier ones."""
    for call_id, child in children_of(run.record).items():
        is_asked = child.waiting and child_calls.was_asked(run.record, child.waiting)
        if not (is_asked or child_calls.open_stand_ins(run)):
            continue
        tool = agent.fixed_tools.get(tool_name(run.record.transcript.calls[call_id].part))
        async with open_session(child.session) as feed:
            await child_calls.show_results(run, feed)
            await child_calls.pass_on_answers(run, feed)
            starter = child_starter(tool.task_queue if tool else None)
            await recover_run(starter.temporal, feed, child_run_id(child.session), starter)


async def ask_for_children(run: ActivityRun, *, background: bool) -> None:
    """Show the calls that children wait on: with `background`, those children's too."""
    for child in _running(run).values():
        if child.waiting and _has_news(run, child) and (background or not child.background):
            async with open_session(child.session) as feed:
                await child_calls.ask(run, feed, child.name, child.waiting)


def child_starter(task_queue: str | None = None) -> WorkflowStarter:
    return WorkflowStarter(
        activity.client(), payloads.WORKFLOW, task_queue or activity.info().task_queue
    )


async def collect(run: AgentRun) -> None:
    """Hand over each ended child's outcome as a steer, which the prompt takes in exactly once."""
    await _catch_up_after_suspension(run)
    for child in _left_unreported(run):  # each branch that follows needs a report of its own
        await _report(run, child, f"{child.report_id}-{run.record.openings[0].run_id}")
    for child in unreported(run).values():
        if child.status != "running" and (child.background or run.record.stopping):
            await _report(run, child, child.report_id)


async def _report(run: AgentRun, child: ChildStatus, message_id: str) -> None:
    text = await _outcome_of(child)
    if (excess := len(text) - MAX_TEXT_LENGTH) > 0:
        text = f"{text[:MAX_TEXT_LENGTH]}\n[Cut: {excess:,} more characters.]"
    text = f"[Report from {child.name}, not from the user]\n{text}"
    await post_once(run.feed, message_id, text, run_id=run.id)


async def wait_on_children(run: AgentRun, condition: Callable[[], bool]) -> None:
    """Wait for `condition` or an abort. Meanwhile, fail any child whose supervisor is gone."""

    async def recover() -> None:
        await _catch_up_after_suspension(run)
        await asyncio.gather(*(_fail_if_lost(run, *each) for each in _running(run).items()))

    async with run.abort_signal.interrupting():
        await wait_recovering(run.feed, condition, recover)


def _running(run: AgentRun) -> dict[str, ChildStatus]:
    return {
        key: child for key, child in children_of(run.record).items() if child.status == "running"
    }


async def _catch_up_after_suspension(run: AgentRun) -> None:
    """Show which children ended while their supervisors slept, without waiting for them to wake."""
    if len(run.record.openings) > 1:
        for call_id, child in _running(run).items():
            async with open_session(child.session) as feed:
                current = progress_of(child, feed)
            if current.status != "running":
                with suppress(Refused):
                    await show_status(run, call_id, current)


async def _fail_if_lost(run: AgentRun, call_id: str, child: ChildStatus) -> None:
    since = run.record.openings[-1].timestamp
    if await ending_of(activity.client(), supervisor_id(child.session), since):
        await run.refresh()
        if call_id in _running(run):
            with suppress(Refused):
                lost = replace(child, status="error", latest="Its workflow is gone.")
                await show_status(run, call_id, lost)
