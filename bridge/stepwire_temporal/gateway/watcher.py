"""Watches sessions with open runs, for the times when no activity is listening."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio.service import RPCError

from stepwire.errors import RunClosed, StepwireError
from stepwire.fold.conversation import Update
from stepwire.sessions.agent.invocation import Invocation, Plan
from stepwire.sessions.agent.lifecycle import end_run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import AgentSession
from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Answer, Cancel, RunEnd, RunSuspend
from stepwire_temporal.runs.recovery import Ending, cancel_workflow, ending_of, recover_run
from stepwire_temporal.runs.starter import WorkflowStarter

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.35
"""How long a run has to stop by itself: first unprompted, and then once Temporal was told."""
_TENDING_INTERVAL = 3.0
_SUSPENSION_WATCH_SECONDS = 15 * 60  # an open tab renews its token, and the watch, before then


class Watcher:
    """Holds no state that matters: any gateway, or none, may be watching a session."""

    def __init__(self, pool: FeedPool, starter: Callable[[], Awaitable[WorkflowStarter]]) -> None:
        self._pool = pool
        self._starter = starter
        self._watches: dict[str, _Watch] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, session_name: str, launched: Plan | None = None) -> None:
        """Watch a session for as long as it has an open run, or `launched` is about to open one."""
        if (watch := self._watches.get(session_name)) is None:
            watch = self._watches[session_name] = _Watch()
            task = asyncio.create_task(self._run(session_name, watch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        watch.renew(launched)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, session_name: str, watch: "_Watch") -> None:
        ambient_pool.set(self._pool)
        try:
            async with self._pool.feed(session_name) as feed:
                with feed.listening(watch.notice):
                    while watch.is_needed(feed):
                        try:
                            await watch.look(feed, await self._starter())
                        except (StepwireError, RPCError) as error:
                            log.warning("Could not tend session %s: %s", session_name, error)
                        await watch.pause()
        except StepwireError as error:
            log.warning("Could not watch session %s: %s", session_name, error)
        finally:
            del self._watches[session_name]


class _Watch:
    def __init__(self) -> None:
        self._launched: dict[str, Plan] = {}
        self._woken = asyncio.Event()
        self._renewed_at = self._heard_at = time.monotonic()

    def renew(self, launched: Plan | None) -> None:
        self._renewed_at = self._heard_at = time.monotonic()
        if launched and launched.trigger and not isinstance(launched.trigger, Answer):
            self._launched[launched.trigger.message_id] = launched
        self._woken.set()

    def notice(self, update: Update | None) -> None:
        self._heard_at = time.monotonic()
        if update and isinstance(update.event, Cancel | RunSuspend | RunEnd):
            self._woken.set()

    def is_needed(self, feed: SavedFeed) -> bool:
        state = feed.conversation.state
        received = feed.conversation.received  # which a deletion empties
        self._launched = {
            key: plan
            for key, plan in self._launched.items()
            if key not in state.served and plan.trigger and plan.trigger.event_id in received
        }
        is_fresh = time.monotonic() - self._renewed_at < _SUSPENSION_WATCH_SECONDS
        return bool(self._launched) or any(
            is_fresh or not run.suspension for run in state.runs.values()
        )

    async def pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TENDING_INTERVAL):
                await self._woken.wait()

    async def look(self, feed: SavedFeed, starter: WorkflowStarter) -> None:
        self._woken.clear()
        state = feed.conversation.state
        is_quiet = time.monotonic() - self._heard_at >= _TENDING_INTERVAL
        chores = [
            _tend_unopened(feed, starter, launched, is_quiet)
            for launched in self._launched.values()
        ]
        for run_id, record in state.runs.items():
            if record.cancelled and not record.suspension:
                chores.append(_stop(AgentRun(feed, run_id, record.invocations[-1]), starter))
            elif record.cancelled or is_quiet:
                chores.append(recover_run(starter, feed, run_id))
        await asyncio.gather(*chores)


async def _stop(run: AgentRun, starter: WorkflowStarter) -> None:
    """A running activity hears a cancel by itself. Failing that, the workflow does; or else we."""
    feed = run.feed
    if await feed.until(lambda: run.open_state is None, _GRACE_SECONDS):
        return

    async def end_if_still_open() -> None:
        if not await feed.until(lambda: run.open_state is None, _GRACE_SECONDS):
            await end_run(run, "cancelled")

    await asyncio.gather(cancel_workflow(starter.temporal, run.invocation_id), end_if_still_open())


async def _tend_unopened(
    feed: SavedFeed, starter: WorkflowStarter, launched: Plan, is_quiet: bool
) -> None:
    """Give an accepted message its ending, if it is stopped or lost before any worker opens it."""
    if (trigger := launched.trigger) is None:
        return
    ending: Ending | None = None
    if not feed.conversation.state.early_cancels.isdisjoint((trigger.message_id, launched.run_id)):
        ending = ("cancelled", None)
    elif is_quiet:
        ending = await ending_of(starter.temporal, launched.invocation_id, trigger.timestamp)
    if ending is None:
        return
    async with AgentSession(feed.name) as session:
        run = session.create_run(Invocation(feed.name, trigger.event_id))
        with suppress(RunClosed):
            await run.start()
            await run.end(ending[0], error=ending[1])
