"""With one setting, no stored byte holds a conversation's words."""

import base64
import json
import os
from contextlib import AsyncExitStack

import pytest

from stepwire import ClientSession, ConfigurationError, StepwireError
from stepwire.encryption import Keyring
from stepwire.ledger.ledger import Ledger
from stepwire_temporal.testing.model import ToolCall
from tests.support import DATA, calls, history_events, texts

VARIABLE = "STEPWIRE_ENCRYPTION_KEYS"
OLD, NEW = (base64.b64encode(os.urandom(32)).decode() for _ in range(2))

# Planted in a message, a reply, a tool's result, a tool's failure and a denial's header.
MARKERS = ["aardvark", "bandicoot", "value of capybara", "unexpected error", "echidna"]


async def converse(stack):
    stack.model.on(
        "aardvark",
        [ToolCall("lookup", {"key": "capybara"}), ToolCall("flaky", {"failures": 9})],
        ToolCall("refund", {"order": "1"}),
        "bandicoot",
    )
    client = await stack.client()
    await client.wait(await client.send("aardvark"))
    run = await client.wait(await client.deny(calls(client)[2]["toolCallId"], "echidna"))
    assert all(marker in json.dumps(client.messages) for marker in MARKERS)
    return client, run


async def stored_markers(stack, run):
    """For each store, the markers that are among its bytes."""
    temporal, history = await stack.temporal_client(), b""
    for opening in run.openings:
        await history_events(stack, opening.invocation_id)
        events = (await temporal.get_workflow_handle(opening.invocation_id).fetch_history()).events
        history += b"".join(event.SerializeToString() for event in events)
    stores = {"temporal": history}
    for name in ("relay", "ledger"):
        stores[name] = b"".join(path.read_bytes() for path in stack.directory.glob(f"{name}.db*"))
    return {
        name: [marker for marker in MARKERS if marker.encode() in stored]
        for name, stored in stores.items()
    }


async def test_no_store_holds_a_marker(start_stack, monkeypatch):
    plain = await start_stack("tests.apps.agents:agent")
    found = await stored_markers(plain, (await converse(plain))[1])
    assert found == {"temporal": ["unexpected error"], "relay": MARKERS, "ledger": MARKERS}

    encrypted = await start_stack("tests.apps.agents:agent", env={VARIABLE: NEW})
    found = await stored_markers(encrypted, (await converse(encrypted))[1])
    assert found == {"temporal": [], "relay": [], "ledger": []}
    assert encrypted.worker.log.count(" failed (reference ") == 3  # once for each attempt


@pytest.mark.extended
async def test_keys_rotate_and_a_wrong_one_destroys_nothing(start_stack):
    stack = await start_stack("tests.apps.agents:agent")
    processes = [stack.relay, stack.worker, stack.gateway]
    client = await stack.client()

    async def restart_with(keys):
        stack.env[VARIABLE] = keys
        for process in processes:
            await process.restart()

    await client.wait(await client.send("In the clear"))
    await restart_with(OLD)
    await client.wait(await client.send("Under the old key"))

    for keys in (NEW, ""):
        stack.env[VARIABLE] = keys
        for process in processes:
            with pytest.raises(
                StepwireError, match=f"key whose id is .* Add that key to {VARIABLE}"
            ):
                await process.restart()

    await restart_with(f"{NEW},{OLD}")
    script = stack.model.on("Under the new key", "Still here.")
    await client.wait(await client.send("Under the new key"))

    assert len(script.requests[0].messages) == 6
    async with ClientSession(client.name, settings=stack.settings) as subscriber:
        assert texts(subscriber) == texts(await stack.client(client.name)) == texts(client)
    assert not any(key in log for key in (OLD, NEW) for log in stack.logs().values())


@pytest.mark.parametrize("keys", [None, NEW], ids=["none", "another"])
async def test_a_ledger_takes_no_write_from_a_process_that_lacks_its_key(tmp_path, keys):
    url = f"sqlite:///{tmp_path / 'ledger.db'}"
    keyed, lacking = Ledger(url, Keyring(OLD)), Ledger(url, Keyring(keys))
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(keyed.close)
        cleanup.push_async_callback(lacking.close)
        await keyed.check_keys()

        for _ in range(2):
            with pytest.raises(ConfigurationError, match=f"Add that key to {VARIABLE}"):
                await lacking.records.put("chat", "title", "", "aardvark")

        assert await keyed.records.in_session("chat") == []


def test_a_record_opens_only_whole_and_in_its_place():
    keyring = Keyring(OLD)
    encrypted = keyring.encrypt(b"words", "here")

    assert Keyring(f" {NEW} ,\r\n{OLD}\r\n").decrypt(encrypted, "here") == b"words"
    assert encrypted != keyring.encrypt(b"words", "here")
    for stored, place in [(encrypted, "there"), (encrypted[:-1], "here"), (encrypted[:16], "here")]:
        with pytest.raises(ConfigurationError, match="damaged, or moved"):
            keyring.decrypt(stored, place)


def test_a_record_that_only_looks_encrypted_survives_with_no_keys():
    lookalike = Keyring(OLD).encrypt(b"an uploaded file")

    assert Keyring().decrypt(Keyring().encrypt(lookalike)) == lookalike


def test_a_malformed_key_is_named_and_not_quoted():
    with pytest.raises(ConfigurationError, match="Key 2 of") as error:
        Keyring(f"{OLD},hunter2")

    assert "hunter2" not in str(error.value)


def test_a_record_encrypted_in_format_1_still_opens():
    fixture = json.loads((DATA / "formats/sealed-1.json").read_text())

    opened = Keyring(fixture["key"]).decrypt(bytes.fromhex(fixture["sealed"]), fixture["place"])

    assert opened.decode() == fixture["record"]
