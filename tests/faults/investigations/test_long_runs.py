"""Continue-as-new, forced at every step. `benchmarks/long_run.py` waits for Temporal to ask."""

import pytest

from stepwire.wire.events import RunEnd, RunResume, RunStart, RunSuspend
from stepwire_temporal import Findings
from stepwire_temporal.testing.model import Hang, ToolCall
from tests.integration.investigations.support import (
    APP,
    controls,
    crash,
    hold,
    on_stop,
    said_by_users,
)
from tests.support import assert_all_agree, attempts, history_events, texts

pytestmark = pytest.mark.extended

LOOKUP = ToolCall("lookup", {"key": "k"})


@pytest.mark.stack(f"{APP}:restless")
async def test_a_run_crosses_generations_and_a_crash_as_one_run(stack, stock, journal):
    stack.model.on("Go", LOOKUP, LOOKUP, hold("steered"))
    steered = stack.model.on("Faster", LOOKUP, ["Doomed", Hang()], LOOKUP, ["Still here", Hang()])
    on_stop(stack, "Enough", "Four lookups.")
    client = await stack.client()
    watcher, steering = await stock(stack, client.name), await controls(stack, client)
    updates = client.updates()
    run_id = await client.send("Go")
    await journal.wait_for("hold")

    await steering.steer("Faster")
    journal.open("steered")
    await client.until(lambda: "Doomed" in texts(client))
    await crash(stack)
    await client.until(lambda: "Still here" in texts(client))
    findings = await steering.stop("Enough")

    assert findings == Findings("Enough", "Four lookups.")
    lifecycle = []
    async for update in updates:
        if isinstance(update.event, RunStart | RunResume | RunSuspend | RunEnd):
            lifecycle.append(type(update.event))
        if isinstance(update.event, RunEnd):
            break
    assert lifecycle == [RunStart, RunEnd]
    assert len(journal.entries("lookup")) == 4
    assert [len(step) for step in attempts(client.runs[0])] == [1] * 8 + [2] + [1] * 4
    assert said_by_users(steered.requests[-1]) == ["Go", "Faster"]
    # The last generation holds one inference and the findings.
    assert (await history_events(stack, run_id)).count("ACTIVITY_TASK_SCHEDULED") == 2
    await assert_all_agree(stack, client, watcher)
