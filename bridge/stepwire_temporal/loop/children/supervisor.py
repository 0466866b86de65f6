"""The workflow that ties a child to its parent's run, and its activities."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.exceptions import ChildWorkflowError

from stepwire.errors import Refused, RunClosed
from stepwire.fold.conversation import Update
from stepwire.fold.run import AUDIT_STEP_PREFIX, Run
from stepwire.sessions.agent.run import AgentRun, asker_of
from stepwire.sessions.feeds.files import resolve_value
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Cancel, Output
from stepwire.wire.identity import child_run_id
from stepwire.wire.message import json_text
from stepwire.wire.references import file_for
from stepwire_temporal.loop import payloads, requests
from stepwire_temporal.loop.children.status import ChildStatus, cards, show
from stepwire_temporal.loop.inputs import post_once
from stepwire_temporal.loop.payloads import AgentInput
from stepwire_temporal.runs.activity import is_over, long_wait_options, open_session
from stepwire_temporal.runs.recovery import cancel_workflow, ending_of, recover_run
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.workflow import run_locally

SEND_TASK = "stepwire.child.brief"
SUPERVISE_CHILD = "stepwire.child.attend"

_PROGRESS_INTERVAL = 0.2
_TENDING_INTERVAL = 3.0
_CANCEL_GRACE = 0.5


@dataclass(frozen=True)
class Delegation:
    parent_session: str
    parent_run_id: str
    call_id: str
    assignment: AgentInput
    """The child's, but for its input, which is not published yet."""
    heartbeat_timeout: float


@workflow.defn(name="stepwire.tether")
class ChildSupervisorWorkflow:
    """It is apart from the child so that the parent hears even of a child that is terminated."""

    @workflow.run
    async def run(self, delegation: Delegation) -> None:
        event_id = await run_locally(SEND_TASK, delegation, str)
        assignment = replace(delegation.assignment, input_event_id=event_id)
        child = await workflow.start_child_workflow(
            payloads.WORKFLOW,
            assignment,
            id=child_run_id(assignment.session_name),
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
        await workflow.execute_activity(
            SUPERVISE_CHILD, delegation, **long_wait_options(delegation.heartbeat_timeout)
        )
        with suppress(ChildWorkflowError):  # its card tells of that
            await child


@activity.defn(name=SEND_TASK)
async def send_task(delegation: Delegation) -> str:
    """Copy the call's arguments to the child's channel. Returns that message's event id."""
    assignment = delegation.assignment
    async with (
        open_session(delegation.parent_session) as parent,
        open_session(assignment.session_name) as child,
    ):
        if is_over(parent, delegation.parent_run_id):
            raise RunClosed("The run ended before its child began.")
        run = parent.conversation.runs_by_id[delegation.parent_run_id]
        call = run.transcript.calls[delegation.call_id].part
        arguments = await resolve_value(parent, call.get("input", {}))
        text = json_text(arguments) if assignment.tool else arguments["task"]
        if assignment.tool and (file := file_for(arguments, text)):
            await child.ledger.files.put(child.name, file)
            text = json_text(file.reference)
        return (await post_once(child, "task", text, run_client_id=asker_of(run))).event_id


@activity.defn(name=SUPERVISE_CHILD)
async def supervise_child(delegation: Delegation) -> None:
    async with (
        open_session(delegation.parent_session) as parent,
        open_session(delegation.assignment.session_name) as child,
    ):
        await _Supervision(delegation, parent, child).see_through()


class _Supervision:
    """Reads everything from the two logs, so a retry picks up wherever things stand."""

    def __init__(self, delegation: Delegation, parent: SavedFeed, child: SavedFeed) -> None:
        self._delegation = delegation
        self._parent = parent
        self._child = child
        self._child_id = child_run_id(child.name)
        self._starter = WorkflowStarter(activity.client(), "", "")
        self._changed = asyncio.Event()
        self._lost: str | None = None

    async def see_through(self) -> None:
        parent, delegation = self._parent, self._delegation
        with parent.listening(self._notice), self._child.listening(self._notice):
            while not is_over(parent, delegation.parent_run_id):
                self._changed.clear()
                run = parent.conversation.runs_by_id[delegation.parent_run_id]
                if run.cancel_requested:
                    break
                if await self._show_progress(run) != "running":
                    return
                if reason := run.stop_reason:
                    await self._pass_on_stop(reason)
                await self._pause()
        await self._cancel_child()

    @property
    def _run(self) -> Run | None:
        return self._child.conversation.runs_by_id.get(self._child_id)

    def _notice(self, update: Update | None) -> None:
        if update and not isinstance(update.event, Output):
            self._changed.set()

    async def _pause(self) -> None:
        await self._child.until(lambda: self._run and self._run.end, _PROGRESS_INTERVAL)
        try:
            async with asyncio.timeout(_TENDING_INTERVAL):
                await self._changed.wait()
        except TimeoutError:
            if self._run:
                await recover_run(self._starter, self._child, self._child_id)
            elif ending := await ending_of(self._starter.temporal, self._child_id, 0):
                await self._child.refresh()
                self._lost = ending[1] or "It was cancelled before it began."

    async def _show_progress(self, parent: Run) -> str:
        """Returns the status that the card now shows. A suspended run takes no output."""
        call_id = self._delegation.call_id
        shown = cards(parent)[call_id]
        if parent.status == "active" and (card := self._card(shown)) != shown:
            with suppress(Refused):
                await show(AgentRun(self._parent, parent.id, parent.invocation_id), call_id, card)
                return card.status
        return shown.status

    def _card(self, card: ChildStatus) -> ChildStatus:
        if (run := self._run) is None:
            return replace(card, status="error", latest=self._lost) if self._lost else card
        steps = [tries for key, tries in run.steps.items() if not key.startswith(AUDIT_STEP_PREFIX)]
        label = steps[-1][0].start.label if steps else None
        card = replace(card, steps=len(steps), latest=run.error or label or "")
        if run.end is None:
            return card
        return replace(card, status="stopped" if run.stopping else run.end.reason)

    async def _pass_on_stop(self, reason: str) -> None:
        if self._run and not self._run.stopping:
            with suppress(Refused, requests.Unanswered):
                await requests.stop(self._starter.temporal, self._child, reason)

    async def _cancel_child(self) -> None:
        def has_ended() -> object:
            return self._run and self._run.end

        if not has_ended():
            await self._child.publish(Cancel(event_id=str(uuid4()), run_id=self._child_id))
            if not await self._child.until(has_ended, _CANCEL_GRACE):
                await cancel_workflow(self._starter.temporal, self._child_id)
