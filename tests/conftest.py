import gc
import importlib
import logging
import os
import shlex
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from stepwire_temporal.testing.forking import fork_server
from tests import forked_python
from tests.apps.journal import VARIABLE, Journal
from tests.stock.driver import StockChat, StockClient

pytest_plugins = ["stepwire_temporal.testing", "tests.servers"]

# So that no worker is left alone with a long file at the end.
LONGEST_FIRST = ["tests/e2e/page/", "tests/faults/", "tests/e2e/", "tests/integration/"]

# Of `make test-providers` and `make test-ably`, which alone may leave the machine.
REAL_SERVICES = ("STEPWIRE_TEST_PROVIDERS", "STEPWIRE_TEST_ABLY_KEY")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "extended: `make test-all` runs it, and `make test` does not"
    )
    config.addinivalue_line(
        "markers", "extended_except(*cases): its other cases are `extended`. Give ids, or parts"
    )
    config.addinivalue_line("markers", "processes: its stack has real processes, in any tier")
    if not any(map(os.environ.get, REAL_SERVICES)):
        _keep_to_loopback()


def _keep_to_loopback():
    """This process, and each Python process that it starts."""
    guard = importlib.import_module("tests.offline.sitecustomize")
    paths = [str(Path(guard.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join([sys.executable, "-P", forked_python.__file__, fork_server()])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Apply `extended_except`. If it names no case that there is, all of them run."""
    made = yield
    cases = made if isinstance(made, list) else []
    if kept := [case for case in cases if _is_excepted(case)]:
        for case in cases:
            if case not in kept:
                case.add_marker(pytest.mark.extended)
    return made


def _is_excepted(case):
    mark = case.get_closest_marker("extended_except")
    return mark and any(f"-{name}-" in f"-{case.callspec.id}-" for name in mark.args)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers go to one worker: those of a file, and all those of the page."""
    items.sort(key=_place_in_order)
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(
            pytest.mark.xdist_group("page" if file.startswith("tests/e2e/page/") else file)
        )


def pytest_terminal_summary(terminalreporter, config):
    """xdist does not report what was deselected."""
    if config.option.markexpr == "not extended":
        terminalreporter.write_line(
            "Tests marked `extended` were left out: `make test-all` has them."
        )


def pytest_collection_finish():
    """What is loaded by now stays, so the garbage collector need not look through it again."""
    gc.freeze()
    gc.set_threshold(10_000)


def _place_in_order(item):
    places = (n for n, folder in enumerate(LONGEST_FIRST) if item.nodeid.startswith(folder))
    return next(places, len(LONGEST_FIRST))


@pytest.fixture
def stack_defaults(request):
    """Stacks run in process in the tiers that kill nothing, unless a test is marked."""
    kills_nothing = request.node.nodeid.startswith(("tests/integration/", "tests/conformance/"))
    needs_processes = request.node.get_closest_marker("processes")
    return {"in_process": True} if kills_nothing and not needs_processes else {}


@pytest.fixture
async def stock():
    """`await stock(stack, session=None, use_chat=False)` gives a connected stock client."""
    async with AsyncExitStack() as cleanup:

        async def connect(stack, session=None, *, use_chat=False, gateway=None, **options):
            session = session or stack.session_name()
            await stack.watch(session)
            client = (StockChat if use_chat else StockClient)(
                (gateway or stack.gateway).url,
                session,
                hosted=bool(os.environ.get("STEPWIRE_TEST_ABLY_KEY")),
                **options,
            )
            return await cleanup.enter_async_context(client)

        yield connect


@pytest.fixture(scope="module")
def journal_directory(tmp_path_factory):
    """One for a module, whose tests may share their processes."""
    directory = tmp_path_factory.mktemp("journal")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(directory))
        yield directory


@pytest.fixture(autouse=True)
def journal(journal_directory):
    """What test apps record. Every process that a test starts finds it in the environment."""
    for path in journal_directory.iterdir():
        path.unlink()
    return Journal(journal_directory)


@pytest.fixture(autouse=True)
def _restore_log_levels():
    """A command that a test runs in its own process sets them, which would blind `caplog`."""
    yield
    for name in ("stepwire", "stepwire_temporal"):
        logging.getLogger(name).setLevel(logging.NOTSET)
