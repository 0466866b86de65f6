"""Getting news to the agent: into the run in flight, or else as the start of a new one."""

import itertools

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus

from stepwire.errors import Refused
from stepwire.sessions.agent.invocation import plan
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import UserPart
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.control.posting import post_once
from stepwire_temporal.agent.control.requests import confirm_steer, target_run
from stepwire_temporal.agent.resident import workflows
from stepwire_temporal.agent.resident.workflows import (
    Alarm,
    Batch,
    Notification,
    ResidentState,
    ResidentWorkflow,
)
from stepwire_temporal.runs.apps import app_of, find_workflow, memo_for
from stepwire_temporal.runs.queues import app_on
from stepwire_temporal.runs.recovery import ending_of, recover_run
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.watching import is_over, open_session, worker_pool

KIND = "news"

_TENDING_INTERVAL = 3.0
_LATE = "The news above came too late for the last reply. Take it up now."


def resident_id(session_name: str) -> str:
    return f"resident-{session_name}"


async def checked_app(temporal: Client, task_queue: str, session_name: str) -> str | None:
    """The queue's app. A session's name is a resident's id, so another app's may have it."""
    app = await app_on(temporal, task_queue)
    resident = await find_workflow(temporal, resident_id(session_name)) if app else None
    is_running = resident and resident.status == WorkflowExecutionStatus.RUNNING
    if resident and is_running and (other := await app_of(resident)) not in (None, app):
        raise Refused(
            f"The resident of {session_name} belongs to the app {other!r}, not to {app!r}. "
            f"Use another session name, or terminate the workflow {resident.id}."
        )
    return app


async def wake(
    temporal: Client, task_queue: str, app: str | None, room: ResidentState, news: Notification
) -> None:
    await temporal.start_workflow(
        ResidentWorkflow.run,
        room,
        id=resident_id(room.session_name),
        task_queue=task_queue,
        memo=memo_for(app),
        start_signal="wake",
        start_signal_args=[news],
    )


@activity.defn(name=workflows.FORWARD_SCHEDULE)
async def forward_schedule(alarm: Alarm) -> None:
    temporal, task_queue = activity.client(), activity.info().task_queue
    app = await checked_app(temporal, task_queue, alarm.room.session_name)
    await wake(temporal, task_queue, app, alarm.room, alarm.news)


@activity.defn(name=workflows.DELIVER)
async def deliver(batch: Batch) -> None:
    records = worker_pool().ledger.records
    async with open_session(batch.session_name) as feed:
        found = [await records.get(feed.name, KIND, news.id) for news in batch.news]
        if text := "\n\n".join(record.value for record in found if record):
            await _tell(feed, batch.message_id, text)
        for news in batch.news:
            if not news.recurs:
                await records.delete(feed.name, KIND, news.id)


@activity.defn(name=workflows.FORGET)
async def forget(batch: Batch) -> None:
    for news in batch.news:
        if not news.scheduled:
            await worker_pool().ledger.records.delete(batch.session_name, KIND, news.id)


async def _tell(feed: SavedFeed, message_id: str, text: str) -> None:
    starter = WorkflowStarter(activity.client(), contracts.WORKFLOW, activity.info().task_queue)
    for round_number in itertools.count():
        message = await post_once(feed, f"{message_id}-{round_number}", text, **_placement(feed))
        if message.run_id is None:
            return await _start_run(starter, feed, message)
        try:
            return await confirm_steer(starter.temporal, feed, message)
        except Refused:
            await _outlast(starter, feed, message.run_id)
            text = _LATE  # an unread steer stays in the conversation, so it is not repeated
    return None


def _placement(feed: SavedFeed) -> dict[str, str | None]:
    if feed.conversation.state.runs:
        return {"run_id": target_run(feed, None).id}
    keys = [draft.key for shown in feed.conversation.tree.path() for draft in shown.drafts]
    return {"parent": keys[-1] if keys else None}


async def _outlast(starter: WorkflowStarter, feed: SavedFeed, run_id: str) -> None:
    while not await feed.until(lambda: is_over(feed, run_id), _TENDING_INTERVAL):
        await recover_run(starter, feed, run_id)


async def _start_run(starter: WorkflowStarter, feed: SavedFeed, message: UserPart) -> None:
    """Returns once the log shows the run, so that the next news finds it in flight."""
    planned = plan(feed, message)
    await starter.launch(feed.name, planned)
    while not await feed.until(
        lambda: message.message_id in feed.conversation.state.served, _TENDING_INTERVAL
    ):
        if await ending_of(starter.temporal, planned.invocation_id, 0):
            return
