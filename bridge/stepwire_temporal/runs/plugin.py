"""`StepwirePlugin`, which wires a Temporal client and its workers, and encrypts what they store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepwire.encryption import Keyring
from stepwire.errors import StepwireError
from stepwire.options import checked
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.settings import Settings
from stepwire_temporal.runs.apps import (
    AppInterceptor,
    apps_of_workflows,
    holding_queue,
    identity_with,
)
from stepwire_temporal.runs.blocking import reporting_blocks
from stepwire_temporal.runs.failures import is_reported
from stepwire_temporal.runs.guard import RunGuardWorkflow, sweep_terminated
from stepwire_temporal.runs.hooks import WorkerHooks
from stepwire_temporal.runs.interceptors import RunInterceptor
from stepwire_temporal.runs.lifecycle import ACTIVITIES
from stepwire_temporal.runs.naming import OUR_PACKAGES, AppIdentity, AppName
from stepwire_temporal.runs.notifications import HOOK_ACTIVITIES, HooksWorkflow
from stepwire_temporal.runs.recovery import sweep_waiters

log = logging.getLogger(__name__)

# What a one-file app imports beside its workflow. The sandbox would load it anew for every run.
_ACTIVITY_LIBRARIES = ("anthropic", "httpx", "litellm", "openai", "pydantic", "pydantic_core")

# A process with no keys has no codec, and Temporal's error then quotes this name.
_ENCODING = b"binary/encrypted-with-STEPWIRE_ENCRYPTION_KEYS"


@checked
class StepwirePlugin(SimplePlugin):
    """The Temporal plugin that `open_run` needs. Give it to `Client.connect(plugins=[...])`.

    It sets no payload converter. Workers made from that client share one channel connection among
    their activities.

    Args:
        name: The name of the `App` that those workers serve, if it was given one.
    """

    def __init__(self, *, name: AppName | None = None, settings: Settings | None = None) -> None:
        keyring = Keyring.from_settings(settings or Settings())
        super().__init__(
            "stepwire",
            data_converter=partial(encrypting, keyring=keyring) if keyring else None,
            interceptors=[RunInterceptor(lambda: self._runtime)],
            activities=[*ACTIVITIES, *HOOK_ACTIVITIES],
            workflows=_with_ours,
            workflow_runner=_with_passthrough,
        )
        self._app_name = name
        self._settings = settings
        self._runtime: Runtime | None = None
        self._owns_runtime = True
        self._running_workers = 0

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        activities = config.get("activities", ())
        config = super().configure_worker(config)
        if (app := app_interceptor(config)) is None:  # the worker is not from `App.worker`
            defaults = apps_of_workflows(config.get("workflows", ()), activities)
            app = AppInterceptor([AppIdentity(self._app_name)] if self._app_name else defaults)
            config["interceptors"] = [app, *config.get("interceptors", ())]
        identity = config.get("identity") or config["client"].identity
        config["identity"] = identity_with(identity, app.apps)
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        async with AsyncExitStack() as running:
            try:
                await running.enter_async_context(self._shared_runtime(worker))
                config = worker.config(active_config=True)
                for interceptor in config.get("interceptors", ()):
                    if isinstance(interceptor, WorkerHooks):
                        await running.enter_async_context(interceptor.running())
                if app := app_interceptor(config):
                    queue = holding_queue(worker.client, worker.task_queue, app.apps)
                    await running.enter_async_context(queue)
                    app.admitted.set()
                if config.get("workflows"):
                    sweep = asyncio.create_task(sweep_terminated(worker.client, worker.task_queue))
                    running.callback(sweep.cancel)
            except BaseException:
                await _end_without_polling(worker, next)
                raise
            with reporting_blocks():
                await next(worker)

    @asynccontextmanager
    async def _shared_runtime(self, worker: Worker) -> AsyncIterator[None]:
        runtime = self._runtime = self._runtime or Runtime(self._settings)
        self._running_workers += 1
        connecting = asyncio.create_task(_connect_early(runtime))
        sweeping = asyncio.create_task(sweep_waiters(worker.client, runtime))
        try:
            await runtime.open_ledger(is_worker=True)
            async with runtime.ledger_check.enforced(worker.shutdown):
                yield
        finally:
            connecting.cancel()
            sweeping.cancel()
            self._running_workers -= 1
            if self._owns_runtime and not self._running_workers:
                self._runtime = None
                await runtime.close()


@asynccontextmanager
async def polling(worker: Worker) -> AsyncIterator[None]:
    """Run a worker. On entry it has found that its task queue is its app's."""
    logging.getLogger("temporalio.activity").addFilter(_is_not_a_repeat)
    async with worker:
        if own := app_interceptor(worker.config()):
            await own.admitted.wait()
        yield


def _is_not_a_repeat(record: logging.LogRecord) -> bool:
    """Temporal logs each failed activity, also one whose failure we have logged."""
    return not (record.exc_info and is_reported(record.exc_info[1]))


def app_interceptor(config: WorkerConfig) -> AppInterceptor | None:
    interceptors = config.get("interceptors", ())
    return next((each for each in interceptors if isinstance(each, AppInterceptor)), None)


def runtime_of(client: Client) -> Runtime | None:
    """The runtime that the client's workers share, while any of them runs."""
    return next((plugin._runtime for plugin in _plugins_of(client)), None)


def lend_runtime(client: Client, runtime: Runtime) -> None:
    """Have the client's workers use `runtime`. Its owner closes it, after they have stopped."""
    for plugin in _plugins_of(client):
        plugin._runtime, plugin._owns_runtime = runtime, False


def _plugins_of(client: Client) -> list[StepwirePlugin]:
    return [each for each in client.config()["plugins"] if isinstance(each, StepwirePlugin)]


async def _end_without_polling(worker: Worker, run: Callable[[Worker], Awaitable[None]]) -> None:
    """`shutdown`, and so `async with worker`, waits for ever on a worker that was never run.

    So run it, and cancel that during its first step, in which it checks its namespace.
    """
    running = asyncio.ensure_future(run(worker))
    while not (worker.is_running or running.done()):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)


async def _connect_early(runtime: Runtime) -> None:
    try:
        await runtime.check()
    except StepwireError as error:
        log.warning("The worker cannot use its channel yet: %s", error)


def _with_ours(workflows: Sequence[type] | None) -> Sequence[type]:
    # A worker with only activities must not begin to take workflow tasks.
    return [*workflows, RunGuardWorkflow, HooksWorkflow] if workflows else []


def _with_passthrough(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    # A lazy name that was first asked for inside the sandbox would be loaded there, as a copy.
    for package in map(import_module, OUR_PACKAGES):
        for name in package.__all__:
            getattr(package, name)
    passed_through = (*OUR_PACKAGES, *_ACTIVITY_LIBRARIES)
    return replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules(*passed_through)
    )


def encrypting(converter: DataConverter | None, keyring: Keyring) -> DataConverter:
    """The user's converter with encryption last. A failure converter of their own is kept."""
    converter = converter or DataConverter.default
    if not keyring or isinstance(converter.payload_codec, _Codec):
        return converter
    failures = converter.failure_converter_class
    if failures is DefaultFailureConverter:
        failures = DefaultFailureConverterWithEncodedAttributes
    codec = _Codec(keyring, converter.payload_codec)
    return replace(converter, payload_codec=codec, failure_converter_class=failures)


class _Codec(PayloadCodec):
    def __init__(self, keyring: Keyring, inner: PayloadCodec | None) -> None:
        self._keyring = keyring
        self._inner = inner

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self._inner:
            payloads = await self._inner.encode(payloads)
        return [
            Payload(metadata={"encoding": _ENCODING}, data=self._keyring.encrypt(plain))
            for plain in map(Payload.SerializeToString, payloads)
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = [
            Payload.FromString(self._keyring.decrypt(payload.data))
            if payload.metadata.get("encoding") == _ENCODING
            else payload
            for payload in payloads
        ]
        return await self._inner.decode(plain) if self._inner else plain
