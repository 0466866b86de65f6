"""Sub-agents and background tools."""

import pytest

from stepwire import GatewayError
from stepwire_temporal.testing.model import Hang, ToolCall
from tests.integration.investigations.support import (
    APP,
    REFUND,
    cards,
    crash,
    ended,
    give,
    hold,
    report,
    said_by_users,
)
from tests.support import assert_all_agree, calls, texts

pytestmark = [pytest.mark.extended, pytest.mark.stack(f"{APP}:agent")]

LOOKUP = ToolCall("lookup", {"key": "k"})


@pytest.mark.stack(authorize=f"{APP}:authorize")
async def test_a_parent_waits_through_a_crash_while_its_readers_watch_the_child(stack, journal):
    parent = stack.model.on("Go", give("ask_middle", "Pass it on"), "Thanks.")
    stack.model.on("Pass it on", give("ask", "Dig"), lambda request: request.tool_results[0])
    digging = stack.model.on("Dig", LOOKUP, ["Half", Hang()], "Gold.")
    access = {"x-access": "room read send cancel"}
    client = await stack.client("room", headers=access)
    run_id = await client.send("Go")
    await client.until(lambda: [card["latest"] for card in cards(client)] == ["ask"])
    child = await stack.client(cards(client)[0]["session"], headers=access)
    await child.until(lambda: cards(child))
    grandchild = await stack.client(cards(child)[0]["session"], headers=access)
    await grandchild.until(lambda: texts(grandchild) == ["Dig", "Half"])

    with pytest.raises(GatewayError, match="no access"):
        await stack.client(child.name, headers={"x-access": "other read"})
    with pytest.raises(GatewayError, match="right to cancel"):
        await child.stop("Readers may not")
    await crash(stack)
    await client.wait(run_id)

    assert parent.requests[-1].tool_results == ["Gold."]
    assert digging.requests[0].messages[0]["content"] == "Help."
    assert [(e["caller"], e["session"]) for e in journal.entries("lookup")] == [("ann", "room")]
    assert [(card["name"], card["status"]) for card in cards(client)] == [
        ("ask_middle-1", "complete")
    ]
    for viewer in (client, child, grandchild):
        await stack.assert_agreement(viewer)


@pytest.mark.stack(f"{APP}:restless")
async def test_background_work_outlives_continue_as_new_a_suspension_and_a_crash(
    stack, stock, journal
):
    started = [give("start", "Dig"), ToolCall("scan", {"gate": "scan"})]
    stack.model.on("Go", started, LOOKUP, REFUND, "Waiting.")
    stack.model.on("Dig", hold("dig"), "Gold.")
    stack.model.on(report("start-1", "Gold."), "One to go.")
    last = stack.model.on(report("scan-2", "scan opened"), "All done.")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Go")
    assert (await client.wait(run_id)).status == "suspended"
    await journal.wait_for("hold", 2)

    journal.open("dig")
    await crash(stack)
    await client.approve(calls(client)[-1]["toolCallId"])
    await client.until(lambda: "One to go." in texts(client))
    assert client.runs[0].status == "active"
    journal.open("scan")

    assert (await ended(client, run_id)).status == "complete"
    reports = [report("start-1", "Gold."), report("scan-2", "scan opened")]
    assert said_by_users(last.requests[0]) == ["Go", *reports]
    assert [card["status"] for card in cards(client)] == ["complete", "complete"]
    await assert_all_agree(stack, client, watcher)
