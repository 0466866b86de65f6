"""The pytest plugin."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack
from typing import Any

import pytest
import pytest_asyncio

from stepwire_temporal.devtools.temporal import TemporalServer, temporal_server
from stepwire_temporal.testing.forking import warm_up
from stepwire_temporal.testing.stack import Stack

_STACKS = pytest.StashKey[list[Stack]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stack(app, **options): what the `stack` fixture runs")


@pytest.fixture(scope="session")
def stepwire_temporal_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[TemporalServer]:
    """One server for all of a pytest process's tests. Each stack revives it if need be."""
    warm_up()
    with temporal_server(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest_asyncio.fixture(loop_scope="function")
async def start_stack(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> AsyncIterator[Callable[..., Awaitable[Stack]]]:
    """`await start_stack(app, **options)` gives a running `Stack` that ends with the test."""
    async with AsyncExitStack() as cleanup:

        async def start(app: str | None = None, **options: Any) -> Stack:
            if app is not None and "temporal" not in options:
                options["temporal"] = request.getfixturevalue("stepwire_temporal_server")
            stack = Stack(app, directory=tmp_path_factory.mktemp("stack"), **options)
            request.node.stash.setdefault(_STACKS, []).append(stack)
            return await cleanup.enter_async_context(stack)

        yield start


@pytest_asyncio.fixture(loop_scope="function")
async def stack(
    request: pytest.FixtureRequest, start_stack: Callable[..., Awaitable[Stack]]
) -> Stack:
    """A running `Stack`, as `@pytest.mark.stack` says. Nearer marks override those further out."""
    options: dict[str, Any] = {}
    for mark in reversed([*request.node.iter_markers("stack")]):
        options |= dict(zip(["app"], mark.args, strict=False)) | dict(mark.kwargs)
    if "app" not in options:
        raise pytest.UsageError('The stack fixture needs @pytest.mark.stack("module:attribute").')
    return await start_stack(**options)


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
