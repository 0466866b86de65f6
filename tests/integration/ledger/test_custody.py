"""Exporting and deleting a session."""

import asyncio
import base64
import json

import pytest
from typer.testing import CliRunner

from stepwire import AgentSession, GatewayError, Refused
from stepwire_temporal.cli.commands import commands
from stepwire_temporal.testing.model import Gate
from tests.integration.ledger.support import closing_ledger, on_relay, until_saved, write_turns
from tests.support import texts


async def command(*arguments, env):
    result = await asyncio.to_thread(CliRunner().invoke, commands, arguments, env=env)
    return result.exit_code, result.stdout


@pytest.mark.parametrize("hosted", [False, True], ids=["relay", "hosted"])
async def test_a_deleted_session_never_comes_back(start_stack, hosted):
    stack = await start_stack("tests.apps.agents:agent", hosted=hosted)
    client = await stack.client()
    watcher = await stack.client(client.name)
    note = await client.upload(b"the secret file", "text/plain", "note.txt")
    await client.wait(await client.send([note]))
    stack.model.on("The secret", ["Kept ", gate := Gate(), "safe."])
    run_id = await client.send("The secret")
    await gate.reached()
    with pytest.raises(Refused, match="Stop it before deleting"):
        await client.delete()
    gate.open()
    await client.wait(run_id)

    exported = await client.export()
    assert exported["messages"] == client.messages
    assert base64.b64decode(exported["files"][note["url"]]["base64"]) == b"the secret file"
    assert [event["name"] for event in exported["events"]].count("ai-run-end") == 2

    await client.delete()

    assert client.messages == []
    await watcher.until(lambda: not watcher.messages)
    with pytest.raises(GatewayError, match="no such file"):
        await client.download(note["url"])
    if not hosted:
        assert (await on_relay(stack, "GET", f"{client.name}/messages")).json() == []
    # The worker and the gateway both had it folded.
    await client.wait(await client.send("Afresh"))
    assert [m["content"] for m in stack.model.requests[-1].messages] == ["Be brief.", "Afresh"]
    await until_saved(stack, client)
    assert texts(await stack.client(client.name)) == ["Afresh", "OK."]
    assert "secret" not in json.dumps(await client.export())
    await stack.assert_agreement(client)


async def test_the_commands_take_a_session_and_its_sub_agents(start_stack):
    stack = await start_stack()
    child, stranger = f"stepwire:child:{'1f' * 12}:parent", f"stepwire:child:{'1f' * 12}:other"
    for name in (child, stranger):
        await write_turns(stack.settings, name, 1)
    cards = [{"type": "data-child", "data": {"session": name}} for name in (child, stranger)]
    await write_turns(stack.settings, "parent", 1, extra=cards)

    status, output = await command("export", "parent", env=stack.env)
    assert (status, [part["session"] for part in json.loads(output)["children"]]) == (0, [child])

    assert (await command("delete", "parent", env=stack.env))[0] != 0  # nobody confirmed it
    assert await command("delete", "parent", "--yes", env=stack.env) == (0, "Deleted parent.\n")

    async with closing_ledger(stack.settings.ledger) as ledger:
        pages = [await ledger.turns.page(name) for name in ("parent", child, stranger)]
    assert [bool(page.messages) for page in pages] == [False, False, True]
    async with AgentSession("parent", settings=stack.settings) as session:
        assert (await session.export())["events"] == []
