"""The pytest plugin."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import pytest
import pytest_asyncio

from stepwire.errors import ConfigurationError
from stepwire_temporal.devtools.servers import TemporalServer, neutral_environment, temporal_server
from stepwire_temporal.testing.forking import fork_server
from stepwire_temporal.testing.in_process import restore_environment
from stepwire_temporal.testing.patches import watching_patches
from stepwire_temporal.testing.stack import Stack

_STACKS = pytest.StashKey[list[Stack]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stack(app, **options): what the `stack` fixture runs")
    if shared := getattr(config, "workerinput", {}).get("stepwire_fork_server"):
        fork_server(shared)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    """Patches from before now are other plugins' own."""
    cleanup = ExitStack()
    cleanup.enter_context(watching_patches(pytest.MonkeyPatch))
    session.config.add_cleanup(cleanup.close)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """One fork server for all of xdist's workers."""
    if node.gateway.spec.popen:
        node.workerinput["stepwire_fork_server"] = fork_server()


@pytest.fixture(scope="session")
def stepwire_temporal_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[TemporalServer]:
    """One server for all of a pytest process's tests. Each stack revives it if need be."""
    with temporal_server(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture(scope="module")
def _stepwire_shared_stacks() -> Iterator[list[tuple[object, Stack]]]:
    """The stacks that a module's tests share, each with the options and variables it began with."""
    stacks: list[tuple[object, Stack]] = []
    yield stacks
    for _, stack in stacks:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(stack.__aexit__())


@pytest.fixture
def stack_defaults() -> dict[str, Any]:
    """Options for every stack. Override it in a `conftest.py` or a module."""
    return {}


@pytest_asyncio.fixture(loop_scope="function")
async def start_stack(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    monkeypatch: pytest.MonkeyPatch,  # so that its patches hold until the app has stopped
    stack_defaults: dict[str, Any],
    _stepwire_shared_stacks: list[tuple[object, Stack]],
) -> AsyncIterator[Callable[..., Awaitable[Stack]]]:
    """`await start_stack(app, **options)` gives a running `Stack` that ends with the test.

    With `shared=True`, its processes go on to the module's next test with the same options.
    """
    async with AsyncExitStack() as cleanup:
        stacks = request.node.stash.setdefault(_STACKS, [])

        async def start(app: Any = None, **options: Any) -> Stack:
            options = stack_defaults | options | ({} if app is None else {"app": app})
            is_shared = options.pop("shared", False)
            if options.get("app") is not None and "temporal" not in options:
                options["temporal"] = request.getfixturevalue("stepwire_temporal_server")
            # Running processes would miss a change of the environment.
            key = (options, neutral_environment() | {"PYTEST_CURRENT_TEST": ""})
            kept = (each for used, each in _stepwire_shared_stacks if is_shared and used == key)
            running = next(kept, None)
            stack = running or Stack(**options, directory=tmp_path_factory.mktemp("stack"))
            stacks.append(stack)
            if not is_shared:
                return await cleanup.enter_async_context(stack)
            if stack.in_process:
                raise ConfigurationError(
                    "A stack that is in process ends with its test's event loop: drop shared=True."
                )
            if not running:
                _stepwire_shared_stacks.append((key, await stack.__aenter__()))
            stacks[-1] = own = await cleanup.enter_async_context(stack.shared())
            return own

        yield start


@pytest_asyncio.fixture(loop_scope="function")
async def stack(
    request: pytest.FixtureRequest,
    stack_defaults: dict[str, Any],
    start_stack: Callable[..., Awaitable[Stack]],
) -> Stack:
    """A running `Stack`, as `@pytest.mark.stack` says. Nearer marks override those further out."""
    options = dict(stack_defaults)
    for mark in reversed([*request.node.iter_markers("stack")]):
        options |= dict(zip(["app"], mark.args, strict=False)) | dict(mark.kwargs)
    if "app" not in options:
        raise pytest.UsageError('The stack fixture needs @pytest.mark.stack("module:attribute").')
    return await start_stack(**options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        yield
    finally:
        if any(started.in_process for started in item.stash.get(_STACKS, [])):
            restore_environment()  # undoing a `setenv` may have brought the stack's value back


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for started in item.stash.get(_STACKS, []):
            for name, log in started.logs().items():
                report.sections.append((f"Log of {name}", log[-20_000:]))
    return report
