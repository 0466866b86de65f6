"""The one plugin that does all the wiring."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepwire.encryption import Keyring
from stepwire.errors import StepwireError
from stepwire.options import checked
from stepwire.sessions.feeds.pool import FeedPool
from stepwire.settings import Settings
from stepwire_temporal.runs.activities import ACTIVITIES
from stepwire_temporal.runs.codec import encrypting
from stepwire_temporal.runs.guard import Guard
from stepwire_temporal.runs.interceptors import RunInterceptor

log = logging.getLogger(__name__)

_OUR_PACKAGES = ("stepwire", "stepwire_temporal")
# What a one-file app imports beside its workflow. The sandbox would load it anew for every run.
_ACTIVITY_LIBRARIES = ("anthropic", "httpx", "litellm", "openai", "pydantic", "pydantic_core")


@checked
class StepwirePlugin(SimplePlugin):
    """Give it to `Client.connect(plugins=[...])`. It sets no payload converter.

    Workers made from that client share one channel connection among their activities.
    """

    def __init__(self, *, settings: Settings | None = None) -> None:
        keyring = Keyring.from_settings(settings or Settings())
        super().__init__(
            "stepwire",
            data_converter=partial(encrypting, keyring=keyring) if keyring else None,
            interceptors=[RunInterceptor(lambda: self._pool)],
            activities=ACTIVITIES,
            workflows=_with_guard,
            workflow_runner=_with_passthrough,
        )
        self._settings = settings
        self._pool: FeedPool | None = None
        self._running_workers = 0

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        pool = self._pool = self._pool or FeedPool(self._settings)
        self._running_workers += 1
        connecting = asyncio.create_task(_connect_early(pool))
        try:
            await pool.open_ledger()
            await next(worker)
        finally:
            connecting.cancel()
            self._running_workers -= 1
            if not self._running_workers:
                self._pool = None
                await pool.close()


def pool_of(client: Client) -> FeedPool | None:
    """The pool that the client's workers share, while any of them runs."""
    plugins = client.config()["plugins"]
    return next((p._pool for p in plugins if isinstance(p, StepwirePlugin)), None)


async def _connect_early(pool: FeedPool) -> None:
    try:
        await pool.check()
    except StepwireError as error:
        log.warning("The worker cannot use its channel yet: %s", error)


def _with_guard(workflows: Sequence[type] | None) -> Sequence[type]:
    # A worker with only activities must not begin to take workflow tasks.
    return [*workflows, Guard] if workflows else []


def _with_passthrough(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    # A lazy name that was first asked for inside the sandbox would be loaded there, as a copy.
    for package in map(import_module, _OUR_PACKAGES):
        for name in package.__all__:
            getattr(package, name)
    passed_through = (*_OUR_PACKAGES, *_ACTIVITY_LIBRARIES)
    return replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules(*passed_through)
    )
