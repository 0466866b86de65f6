import itertools

import pytest

from stepwire_temporal.devtools.servers import Process, neutral_environment
from stepwire_temporal.testing.forking import ForkedCommand
from tests.e2e.cli.support import Command


@pytest.fixture
async def command():
    """Starts the installed command."""
    started = []

    def start(*arguments, env=None, terminal=False):
        variables = neutral_environment() | {"TERM": "xterm"} | (env or {})
        started.append(Command(arguments, variables, terminal))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def forked(tmp_path):
    """Starts the command in `tmp_path`, without paying for its imports."""
    started, numbers = [], itertools.count()

    def start(*arguments, env=None):
        log = tmp_path / f"{next(numbers)}.log"
        variables = neutral_environment() | (env or {})
        process = Process(
            arguments[0], lambda: ForkedCommand(arguments, variables, log, tmp_path), log, "ready"
        )
        started.append(process)
        process.launch()
        return process

    yield start
    for process in started:
        process.close()


@pytest.fixture
def refusal(forked):
    """Runs a command that must fail, and gives its one line of output."""

    async def run(*arguments, env=None):
        process = forked(*arguments, env=env)
        assert await process.wait() == 1, process.log
        [line] = process.log.splitlines()
        assert line.startswith("Error: ")
        return line

    return run
