"""Steers and stops, as Temporal Updates, and `Controls`, which asks for them from Python."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any
from uuid import uuid4

from temporalio import activity
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionDescription,
    WorkflowFailureError,
    WorkflowQueryFailedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import InvalidInput, LedgerUnavailable, Refused, ShownError
from stepwire.fold.run import Run
from stepwire.options import Name, checked, checked_call
from stepwire.sessions.agent.invocation import Invocation, final_answer, plan
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.feed import Feed
from stepwire.sessions.feeds.runtime import Runtime, runtime_for
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings
from stepwire.wire.events import UserPart
from stepwire.wire.identity import check_session_name
from stepwire.wire.message import well_formed
from stepwire_temporal.app import App
from stepwire_temporal.loop import payloads, requests
from stepwire_temporal.loop.payloads import Findings, StopRequest
from stepwire_temporal.runs.apps import app_of, app_on, find_workflow, memo_for
from stepwire_temporal.runs.client import connect, with_plugin
from stepwire_temporal.runs.failures import describe
from stepwire_temporal.runs.naming import AppIdentity
from stepwire_temporal.runs.payloads import DEFAULT_TASK_QUEUE
from stepwire_temporal.runs.recovery import settle_calls

MAX_TEXT_LENGTH = 12_000
"""In characters. At four bytes each, it still fits one publish."""

STOP_RECORD = "stop"
TAKES_STEERS = "takes_steers"
MAX_REASON_LENGTH = 1000
NO_REASON = "It was told to stop."
_MAX_ID_LENGTH = 200
_ANSWER_SECONDS = 10.0
_RESEND_SECONDS = 0.2
_LEDGER_SECONDS = 2.0
_OVER = "The run is over."


def checked_text(text: object, what: str, limit: int = MAX_TEXT_LENGTH) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise InvalidInput(f"{what} must be text, and cannot be empty.")
    if len(text) > limit:
        raise InvalidInput(f"{what} is at most {limit:,} characters, not {len(text):,}.")
    return well_formed(text.strip())


def posted(feed: Feed, message_id: str) -> UserPart | None:
    if message_id not in feed.conversation.state.message_ids:
        return None
    for event, verdict in reversed(feed.conversation.received.values()):
        if isinstance(event, UserPart) and (event.message_id, verdict.kind) == (
            message_id,
            "count",
        ):
            return event
    return None


async def post_once(feed: Feed, message_id: str, text: str, **placement: Any) -> UserPart:
    """The message with this id, which is published now unless the session has it."""
    if earlier := posted(feed, message_id):
        return earlier
    # Under the same event id, a repeat would join the message as a second part.
    message = UserPart(
        event_id=str(uuid4()),
        message_id=message_id,
        ui_id=message_id,
        part={"type": "text", "text": text},
        **placement,
    )
    try:
        await feed.publish(message)
    except Refused:
        if earlier := posted(feed, message_id):
            return earlier
        raise
    return message


class Unanswered(ShownError):
    """No worker took a request in time. It may still take effect, and is safe to repeat."""


class _MovedOn(Refused):
    """The workflow has let go of the run, or is about to. The log says what came of that."""


async def steer(
    temporal: Client,
    feed: SavedFeed,
    text: object,
    *,
    run_id: str | None = None,
    message_id: str | None = None,
    by: str | None = None,
    app: App | None = None,
) -> UserPart:
    """Add a message to a run, and return once the run is bound to read it.

    Here and in `stop`, `app` says whether its runs take that. Without it, their workflow does.
    """
    text = checked_text(text, "A steer")
    message_id = checked_text(message_id or str(uuid4()), "A message's id", _MAX_ID_LENGTH)
    await feed.recall([message_id, run_id or ""])
    if (message := posted(feed, message_id)) is None:
        run = target_run(feed, run_id)
        _check_steerable(run)
        workflow = None if app else await _workflow_of(temporal, run)
        if not (app.steers if app else await _says_it_takes_steers(temporal, workflow)):
            _check_controls(app, workflow)
        message = await post_once(feed, message_id, text, run_id=run.id, run_client_id=by)
    if not message.run_id or message.part.get("text") != text:
        raise Refused(f"The message id {message_id!r} is taken.")
    await confirm_steer(temporal, feed, message)
    return message


async def confirm_steer(temporal: Client, feed: SavedFeed, message: UserPart) -> None:
    """Raise `Refused` unless a steer that is in the log has been read, or will be."""
    run = feed.conversation.runs_by_id[message.run_id or ""]
    invocation_id = run.invocation_id or ""

    def is_settled() -> bool:
        # A later invocation starts from a log that already holds the steer.
        will_resume = run.status == "suspended" or run.invocation_id != invocation_id
        is_read = message.message_id not in run.transcript.pending_steers
        return is_read or (will_resume and not (run.end or run.cancel_requested))

    if is_settled():
        return
    _check_steerable(run)
    handle = temporal.get_workflow_handle(invocation_id)
    try:
        await _acknowledged(partial(handle.execute_update, payloads.STEER, message.message_id))
    except Refused:
        await feed.refresh()
        if not is_settled():
            raise


async def stop(
    temporal: Client,
    feed: SavedFeed,
    reason: object,
    *,
    run_id: str | None = None,
    by: str | None = None,
    task_queue: str = DEFAULT_TASK_QUEUE,
    app: App | None = None,
) -> tuple[Run, str]:
    """Have a run stop with its findings. Returns it, and the workflow that accepted."""
    reason = checked_text(reason, "A stop's reason", MAX_REASON_LENGTH)
    await feed.recall([run_id or ""])
    run = target_run(feed, run_id)
    request = await _request_for(feed, reason, by)
    while not (run.end or run.cancel_requested):
        workflow = await _workflow_of(temporal, run)
        _check_controls(app, workflow)
        seen = (run.status, run.invocation_id)
        try:
            if run.status == "suspended":
                task_queue = workflow.task_queue if workflow else task_queue
                owner = await (app_of(workflow) if workflow else app_on(temporal, task_queue))
                kind = app.workflow_type if app else payloads.WORKFLOW
                await _deny_pending_calls(feed, run)
                return run, await _stop_suspended(
                    temporal, feed, run, request, kind, task_queue, owner
                )
            handle = temporal.get_workflow_handle(run.invocation_id or "")
            await _acknowledged(partial(handle.execute_update, payloads.STOP, request))
            return run, handle.id
        except _MovedOn:
            if not await feed.until(
                lambda seen=seen: (run.status, run.invocation_id) != seen,  # type: ignore[misc]
                _ANSWER_SECONDS,
            ):
                raise
    raise Refused(_OVER)


async def _request_for(feed: SavedFeed, reason: str, by: str | None) -> StopRequest:
    key = uuid4().hex
    try:
        await asyncio.wait_for(
            feed.ledger.records.put(feed.name, STOP_RECORD, key, reason), _LEDGER_SECONDS
        )
    except (LedgerUnavailable, TimeoutError):  # a run has to be stoppable during an outage too
        return StopRequest(reason, by)
    return StopRequest(NO_REASON, by, key)


async def reason_of(feed: SavedFeed, request: StopRequest) -> str:
    record = request.record and await feed.ledger.records.get(
        feed.name, STOP_RECORD, request.record
    )
    return record.value if record else request.reason


async def findings_of(
    temporal: Client, feed: SavedFeed, run_id: str, workflow_id: str
) -> Findings | None:
    """Wait for a stopping workflow to end. None if a cancel or a terminate cut it short."""
    try:
        handle = temporal.get_workflow_handle(workflow_id, result_type=Findings | None)  # type: ignore[arg-type]
        has_summed_up = await handle.result() is not None
    except WorkflowFailureError:
        return None
    await feed.refresh()
    runs = feed.conversation.runs_by_id
    run = runs.get(workflow_id) or runs.get(run_id)  # a fork has its workflow's id
    return Findings(run.stop_reason or "", run.findings or "") if run and has_summed_up else None


def target_run(feed: SavedFeed, run_id: str | None) -> Run:
    """The run with this id, or else the one whose turn it is."""
    runs, open_runs = feed.conversation.runs_by_id, feed.conversation.state.stoppable
    if run_id is None and not open_runs:
        raise Refused("No run is in progress.")
    run_id = run_id or open_runs[0]
    if run_id not in runs:
        raise InvalidInput(f"Session {feed.name} has no run {run_id[:80]!r}.")
    return runs[run_id]


def _check_steerable(run: Run) -> None:
    if run.end:
        raise Refused(_OVER)
    if run.cancel_requested or run.stopping:
        raise Refused(payloads.STOPPING)


async def _deny_pending_calls(feed: SavedFeed, record: Run) -> None:
    """Without the stop's reason, which `on_input` has yet to see."""
    run = AgentRun(feed, record.id, record.invocation_id)
    if run.open_state:
        await settle_calls(run, run.open_state, "The run was stopped.")


async def _stop_suspended(
    temporal: Client,
    feed: SavedFeed,
    run: Run,
    request: StopRequest,
    workflow_type: str,
    task_queue: str,
    app: AppIdentity | None,
) -> str:
    """Summing up takes a workflow: resume the run in one that is born stopping."""
    answer = final_answer(feed.conversation, run)
    if answer is None or (planned := plan(feed, answer)).trigger is None:
        raise _MovedOn(_OVER)
    start: Callable[[], WithStartWorkflowOperation[object, object]] = partial(
        WithStartWorkflowOperation,
        workflow_type,
        Invocation(feed.name, planned.trigger.event_id),
        id=planned.invocation_id,
        task_queue=task_queue,
        memo=memo_for(app),
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
    )
    await _acknowledged(
        lambda: temporal.execute_update_with_start_workflow(
            payloads.STOP, request, start_workflow_operation=start()
        )
    )
    return planned.invocation_id


async def _workflow_of(temporal: Client, run: Run) -> WorkflowExecutionDescription | None:
    """None if Temporal has forgotten the workflow, as it may during a long suspension."""
    return await find_workflow(temporal, run.invocation_id or "none")


async def _says_it_takes_steers(
    temporal: Client, workflow: WorkflowExecutionDescription | None
) -> bool:
    """Ask a workflow other than the loop's. One that knows nothing of steers has no answer."""
    if workflow is None or workflow.workflow_type == payloads.WORKFLOW:
        return False
    asking = temporal.get_workflow_handle(workflow.id).query(TAKES_STEERS)
    try:
        return await asyncio.wait_for(asking, _ANSWER_SECONDS) is True
    except WorkflowQueryFailedError:
        return False
    except TimeoutError:
        raise Unanswered(f"No worker answered in {_ANSWER_SECONDS:g} s.") from None


def _check_controls(app: App | None, workflow: WorkflowExecutionDescription | None) -> None:
    kind = app.workflow_type if app else workflow.workflow_type if workflow else payloads.WORKFLOW
    if not (app.controls if app else kind == payloads.WORKFLOW):
        raise Refused(f"Only the run of an Agent or an adapter takes this, not that of {kind}.")


async def _until_taken(update: Callable[[], Awaitable[object]]) -> None:
    """Send an update again if Temporal drops it, with the workflow task that was to carry it.

    That happens when an activity ends just as the workflow does.
    """
    while True:
        try:
            await update()
            return
        except RPCError as error:
            if error.status != RPCStatusCode.FAILED_PRECONDITION:
                raise
        await asyncio.sleep(_RESEND_SECONDS)


async def _acknowledged(update: Callable[[], Awaitable[object]]) -> None:
    try:
        await asyncio.wait_for(_until_taken(update), _ANSWER_SECONDS)
    except (TimeoutError, WorkflowUpdateRPCTimeoutOrCancelledError):
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None  # the SDK reports our own cancel this way too
        raise Unanswered(
            f"No worker answered in {_ANSWER_SECONDS:g} s. The request may still take effect."
        ) from None
    except WorkflowUpdateFailedError as error:
        reason = describe(error.cause)
        raise (_MovedOn if reason == payloads.SUSPENDING else Refused)(reason) from None
    except WorkflowAlreadyStartedError:
        raise _MovedOn(_OVER) from None
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        raise _MovedOn(_OVER) from None


class SessionAccess:
    """A session's name, and the means to act on it from the server's side."""

    def __init__(
        self,
        session_name: str,
        *,
        temporal: Client | None = None,
        settings: Settings | None = None,
        task_queue: Name | None = None,
    ) -> None:
        self.name = check_session_name(session_name, allow_reserved=True)
        self._temporal = temporal and with_plugin(temporal, settings)
        self._settings = settings
        own_queue = activity.info().task_queue if activity.in_activity() else DEFAULT_TASK_QUEUE
        self._task_queue = task_queue or own_queue

    async def _client(self) -> Client:
        if self._temporal is None:
            is_inside = activity.in_activity()
            self._temporal = activity.client() if is_inside else await connect(self._settings)
        return self._temporal

    def _runtime(self) -> AbstractAsyncContextManager[Runtime]:
        return runtime_for(self._settings)


@checked
class Controls(SessionAccess):
    """Steers and stops a session's run in progress, with the server's own credentials.

    Args:
        temporal: The default is the worker's client, or else as Temporal's configuration says.
        settings: The default is the worker's connection, or else the environment.
        task_queue: The agent's. It is only needed once Temporal has forgotten a suspended run.
    """

    @checked_call
    async def steer(
        self, text: str, *, run_id: str | None = None, message_id: str | None = None
    ) -> None:
        """Give the run new context. Raises `Refused` if it is stopping, concluding or over.

        Calls with the same `message_id` make one steer.
        """
        temporal = await self._client()
        async with self._runtime() as runtime, runtime.feed(self.name) as feed:
            await feed.refresh()
            await requests.steer(temporal, feed, text, run_id=run_id, message_id=message_id)

    @checked_call
    async def stop(self, reason: str, *, run_id: str | None = None) -> Findings | None:
        """Stop the run, and wait for what it had established. None if a cancel cut that short."""
        temporal = await self._client()
        async with self._runtime() as runtime, runtime.feed(self.name) as feed:
            await feed.refresh()
            run, workflow_id = await requests.stop(
                temporal, feed, reason, run_id=run_id, task_queue=self._task_queue
            )
            return await requests.findings_of(temporal, feed, run.id, workflow_id)
