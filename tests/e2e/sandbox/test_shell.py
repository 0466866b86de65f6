"""An agent with the shell tool."""

import json
import sys
from pathlib import Path

import pytest

from stepwire.wire.identity import caller_id
from stepwire_temporal.sandbox.jail import SCRATCH
from stepwire_temporal.testing.model import Gate, ToolCall
from tests.e2e.cli.support import all_gone, family_of
from tests.e2e.sandbox.support import EXAMPLES, WEATHER_KEY, lend, python, records
from tests.support import calls, eventually

APP = """
from datetime import timedelta
from stepwire_temporal import Agent
from stepwire_temporal.sandbox import shell_tool

tools = [shell_tool("policy.toml"), shell_tool("policy.toml", name="careful", approval=True)]
agent = Agent(model="openai/scripted", tools=tools, heartbeat_timeout=timedelta(seconds=3))
"""


@pytest.fixture
async def stack(start_stack, project, weather):
    (project / "app.py").write_text(APP)
    (project / "faq.txt").write_text("Open on Sundays.")
    policy = "[files]\nread = ['faq.txt']\n" + lend("WEATHER", weather.url)
    (project / "policy.toml").write_text(policy)
    return await start_stack("app:agent")


def command(text, tool="shell"):
    return ToolCall(tool, {"command": text})


def outputs(client):
    return [call.get("output") for call in calls(client)]


def fresh_listing():
    """A new guest's folder. A Python that is installed under the same path is mounted in it."""
    inside = [
        path for path in map(Path, (sys.prefix, sys.base_prefix)) if path.is_relative_to(SCRATCH)
    ]
    names = {"project", *(path.relative_to(SCRATCH).parts[0] for path in inside)}
    return "".join(f"{name}\n" for name in sorted(names))


def guests_of(worker, before):
    return family_of(worker.pid) - before


async def test_a_run_has_one_guest_which_ends_with_it(stack, weather):
    fetch = python('call(env["WEATHER_URL"], env["WEATHER_KEY"]); call(env["WEATHER_URL"])')
    gate, before = Gate(), family_of(stack.worker.pid)
    script = stack.model.on(
        "Work",
        command("ls project; cp project/faq.txt note"),
        command("cat note; exit 3"),
        command(fetch),
        [gate, "Done."],
    )
    stack.model.on("Again", command("ls"), "Done.")
    client = await stack.client()
    run_id = await client.send("Work")
    await gate.reached()
    guests = guests_of(stack.worker, before)
    gate.open()
    run = await client.wait(run_id)

    assert len(guests) >= 3
    await all_gone(guests)
    assert outputs(client)[:2] == [
        {"exit_code": 0, "output": "faq.txt\n"},
        {"exit_code": 3, "output": "Open on Sundays."},
    ]
    assert [request.headers["authorization"] for request in weather.requests] == [
        f"Bearer {WEATHER_KEY}"
    ]
    place = f"GET 127.0.0.1:{weather.server_port}"
    assert [record.partition(": ")[0] for record in records(run)] == [
        *[f"allowed a command for {caller_id(run.openings[0].input_client_id)}"] * 3,
        f"allowed {place}",
        f"denied {place}",
    ]
    assert "allowed" not in json.dumps(script.requests[-1].messages)
    await client.wait(await client.send("Again"))
    assert outputs(client)[-1] == {"exit_code": 0, "output": fresh_listing()}
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_files_outlast_an_approval_and_stop_ends_a_command(stack):
    before = family_of(stack.worker.pid)
    stack.model.on(
        "Work", *(command(text, "careful") for text in ("echo kept > a", "cat a", "sleep 100"))
    )
    client = await stack.client()
    run_id = await client.send("Work")
    for count in (1, 2, 3):
        await client.until(
            lambda count=count: (
                len(calls(client)) == count
                and calls(client)[-1]["state"] == "approval-requested"
                and client.runs[0].status == "suspended"
            )
        )
        await client.approve(calls(client)[-1]["toolCallId"])
    await client.until(lambda: len(records(client.runs[0])) == 3)
    guests = guests_of(stack.worker, before)

    await client.cancel()

    assert (await client.wait(run_id)).status == "cancelled"
    assert outputs(client)[1] == {"exit_code": 0, "output": "kept\n"}
    await all_gone(guests)


@pytest.mark.extended
async def test_a_guest_dies_with_its_worker_and_the_next_one_says_it_is_new(stack):
    before = family_of(stack.worker.pid)
    stack.model.on("Work", command("touch a; sleep 100"), command("ls"), "Done.")
    client = await stack.client()
    run_id = await client.send("Work")
    await client.until(lambda: client.runs and records(client.runs[0]))
    guests = await eventually(lambda: guests_of(stack.worker, before))

    await stack.worker.kill()
    await all_gone(guests)
    await stack.add_worker()

    assert (await client.wait(run_id)).status == "complete"
    interrupted, listing = calls(client)
    assert interrupted["state"] == "output-error"
    assert listing["output"]["output"] == fresh_listing()
    assert "new sandbox" in listing["output"]["note"]


@pytest.mark.extended
async def test_the_example(start_stack, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    stack = await start_stack("analyst:agent")
    stack.model.on("Oslo?", command("ls project; grep -c Oslo project/orders.csv"), "Two.")
    client = await stack.client()
    await client.wait(await client.send("Oslo?"))
    assert outputs(client) == [{"exit_code": 0, "output": "orders.csv\n2\n"}]
