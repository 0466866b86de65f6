"""The benchmarks still run. Their figures mean nothing here, so only correctness is asserted."""

import pytest

from benchmarks.figures import Effort, Figures
from benchmarks.measures import front_ends, streams, turns
from benchmarks.report import PAGE, with_tables
from benchmarks.rig import Rig
from benchmarks.tokens import Arrivals, Script, token

SMALLEST = Effort(scale=0)


@pytest.mark.extended
async def test_measures_run_and_lose_nothing():
    figures = Figures()
    async with Rig() as rig:
        for measure in (
            streams.load,
            streams.fanout,
            turns.overhead,
            turns.history,
            front_ends.sse,
        ):
            await measure(rig, SMALLEST, figures)  # each raises if a token goes missing

    assert {"load.p99", "fanout.hub", "turn.tool.stepwire", "turn.tool.empty"} <= set(figures)
    # The guard's start may get a workflow task of its own, which is three events.
    assert figures.median("history.large.events") <= figures.median("history.small.events") + 3


@pytest.mark.parametrize("numbers", [[0, 2], [0, 1, 1, 2], [0, 2, 1]])
def test_a_lost_repeated_or_reordered_token_fails_a_measure(numbers):
    arrivals = Arrivals()
    arrivals.take("".join(map(token, numbers)))

    with pytest.raises(AssertionError, match="lost, repeated or reordered"):
        arrivals.check(Script(tokens=3))


def test_the_manuals_tables_are_those_of_the_saved_figures():
    page = PAGE.read_text()

    assert with_tables(page) == page
