"""Viewers agree, and nothing acknowledged is lost, when the relay, Temporal or a gateway fails."""

import asyncio
import json
import resource
from contextlib import AsyncExitStack

import pytest

from stepwire import ClientSession
from stepwire_temporal.testing.model import Gate, Raw, Reasoning, Text, ToolCall
from tests.faults.guarantees.support import (
    awaiting_refund,
    finish,
    polled,
    refusal_counts,
    shows,
    until,
    worker_behind_proxy,
)
from tests.support import assert_all_agree, attempts, calls, eventually, said, texts

NUMBERS = [f"{number} " for number in range(150)]
SCRIPTS = "Zoë e\u0301 Ελλάς עברית العربية हिन्दी ไทย 漢字 𠮷 👩🏽‍🚀🇳🇴 \u2028\x00\r\n<b>\\u0041"


@pytest.mark.extended
async def test_a_viewer_may_join_at_any_event(stack, stock, hosted, aftermath):
    gates = [Gate() for _ in range(4)]
    stack.model.on(
        "Second",
        [gates[0], Reasoning("Hm."), "One ", gates[1], "two ", ToolCall("lookup", {"key": "k"})],
        [gates[2], "three ", gates[3], "four."],
    )
    client = await stack.client()
    await finish(client, await client.send("First"))
    joiners, stock_joiners = [], []

    async def join_at_each(updates):
        async for update in updates:
            joiners.append(asyncio.create_task(stack.client(client.name)))
            if update.run and update.run.end:
                return

    joining = asyncio.create_task(join_at_each(client.updates()))
    await client.send("Second")
    for gate in gates:
        await gate.reached()
        for page_size in () if hosted else (1, 3, 100):
            stock_joiners.append(await stock(stack, client.name, page_size=page_size))
        gate.open()
    await joining

    assert texts(client) == ["First", "OK.", "Second", "One two three four."]
    assert len(joiners) > 15
    for joiner in await asyncio.gather(*joiners):
        await until(joiner, lambda joiner=joiner: joiner.messages == client.messages)
        await joiner.close()
    # The stock client makes up a second step-start if a token reaches it ahead of its history.
    await assert_all_agree(stack, client, *stock_joiners, ignoring="step-start")
    await aftermath(client)


@pytest.mark.extended
@pytest.mark.needs_relay
async def test_one_stalled_viewer_of_a_hundred_holds_nobody_up(stack, aftermath):
    stack.model.on("Count", Text(NUMBERS))
    client = await stack.client()
    proxy = await stack.proxy(stack.relay)
    through_proxy = stack.settings.model_copy(update={"relay_url": proxy.url})

    async with AsyncExitStack() as cleanup:
        stalled, *others = [
            await cleanup.enter_async_context(ClientSession(client.name, settings=settings))
            for settings in [through_proxy, *[stack.settings] * 99]
        ]
        await proxy.hold()
        run_id = await client.send("Count")
        await asyncio.gather(*(finish(viewer, run_id) for viewer in others))
        assert stalled.messages == []

        await proxy.cut()
        await proxy.release()
        await finish(stalled, run_id)
        assert all(texts(viewer) == ["Count", "".join(NUMBERS)] for viewer in [stalled, *others])
    await aftermath(client)


@pytest.mark.extended
@pytest.mark.needs_relay
@pytest.mark.also_hosted
async def test_quick_reconnections_never_show_anything_twice(stack, stock, aftermath):
    gate = Gate()
    client = await stack.client()
    proxy = await stack.proxy(stack.relay)
    watcher = await stock(stack, client.name, relay_url=proxy.url)
    run, call_id, _ = await awaiting_refund(stack, client, [Text(NUMBERS, 0.005), gate, "end"])
    settings = stack.settings.model_copy(update={"relay_url": proxy.url})
    whole = "".join(NUMBERS) + "end"

    async with ClientSession(client.name, settings=settings) as flaky:

        def is_whole():
            assert whole.startswith(texts(flaky)[1])
            assert len(calls(flaky)) == 1
            return texts(flaky)[1] == whole

        checking = asyncio.create_task(until(flaky, is_whole))
        await client.approve(call_id)
        await until(flaky, lambda: texts(flaky)[1])
        for _ in range(2):
            connections = proxy.connections
            await proxy.cut()
            await eventually(lambda before=connections: proxy.connections > before)
        gate.open()
        await checking

    await finish(client, run.id)
    await aftermath(client, watcher)


@pytest.mark.needs_relay
@pytest.mark.also_hosted
async def test_the_relay_is_killed_mid_stream(stack, stock, aftermath):
    script = stack.model.on("Count", Text(NUMBERS, pace=0.01))
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Count")
    await until(client, lambda: texts(client)[-1].startswith("0 1 2 "))

    await stack.relay.restart()
    await finish(client, run_id)

    assert (texts(client)[1], len(script.requests)) == ("".join(NUMBERS), 1)
    await aftermath(client, watcher)


@pytest.mark.needs_relay
async def test_a_full_disk_holds_a_run_up_and_loses_none_of_it(stack, stock, aftermath):
    gate = Gate()
    stack.model.on("Hi", ["Stored ", gate, "later."])
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await shows(client, "Stored ")
    _, most = roomy = resource.prlimit(stack.relay.pid, resource.RLIMIT_FSIZE)

    async def has_refused():
        return 50300 in await refusal_counts(stack)

    resource.prlimit(stack.relay.pid, resource.RLIMIT_FSIZE, (0, most))
    try:
        gate.open()
        await polled(has_refused)
        assert texts(client) == ["Hi", "Stored "]
    finally:
        resource.prlimit(stack.relay.pid, resource.RLIMIT_FSIZE, roomy)

    assert (await finish(client, run_id)).status == "complete"
    assert texts(client) == ["Hi", "Stored later."]
    await aftermath(client, watcher)


@pytest.mark.extended
@pytest.mark.needs_relay
async def test_lost_acknowledgements_double_nothing(stack, stock, journal, aftermath):
    gate = Gate()
    stack.model.on("Hi", ["One ", gate, Text(["two "]), ToolCall("hold", {"gate": "g"})], "three.")
    await stack.worker.kill()
    _, to_relay = await worker_behind_proxy(stack, "relay")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")

    async def lose_the_acknowledgement(act, has_landed):
        await client._feed.refresh()  # by now the relay has acknowledged all that it has shown
        await to_relay.hold(replies_only=True)
        act()
        await until(client, has_landed)
        await to_relay.cut()
        await to_relay.release()

    await shows(client, "One ")
    await eventually(lambda: texts(watcher)[-1:] == ["One "])
    await lose_the_acknowledgement(gate.open, lambda: "two" in texts(client)[1])
    await until(client, lambda: calls(client) and calls(client)[0].get("preliminary"))
    await watcher.until(lambda: calls(watcher) and calls(watcher)[0].get("preliminary"))
    await lose_the_acknowledgement(
        lambda: journal.open("g"), lambda: calls(client)[0].get("output") == "g opened"
    )
    run = await finish(client, run_id)

    assert (texts(client)[1], attempts(run)) == ("One two three.", [["complete"]] * 3)
    await aftermath(client, watcher)


async def test_temporal_is_restarted_mid_run(stack, stock, journal, aftermath):
    gate = Gate()
    script = stack.model.on("Hi", ["One ", gate, "two ", ToolCall("lookup", {"key": "k"})], "three")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await shows(client, "One ")

    await stack.temporal.kill()
    gate.open()
    await shows(client, "One two ")  # tokens do not pass through Temporal
    await stack.temporal.start()

    assert (await finish(client, run_id)).status == "complete"
    assert texts(client)[1] == "One two three"
    assert (len(script.requests), len(journal.entries("lookup"))) == (2, 1)
    await aftermath(client, watcher)


async def test_the_gateway_is_killed_between_the_publish_and_the_post(stack, aftermath):
    script = stack.model.on("Hi", "Once.")
    client = await stack.client()
    await stack.gateway.kill()

    sending = asyncio.create_task(client.send("Hi"))
    await shows(client, "Hi")
    await stack.gateway.start()
    await finish(client, await sending)

    assert (texts(client), len(script.requests)) == (["Hi", "Once."], 1)
    await aftermath(client)


@pytest.mark.extended
async def test_an_approval_outlasts_the_gateways_restart(stack, journal):
    client = await stack.client()
    _, call_id, _ = await awaiting_refund(stack, client)
    await stack.gateway.kill()

    approving = asyncio.create_task(client.approve(call_id))
    await stack.gateway.start()

    assert (await finish(client, await approving)).status == "complete"
    assert len(journal.entries("refund")) == 1


@pytest.mark.extended
@pytest.mark.needs_relay
async def test_a_send_waits_for_the_token_that_it_needs_to_reconnect(stack, aftermath):
    client = await stack.client()
    await stack.gateway.kill()
    await stack.relay.restart()

    sending = asyncio.create_task(client.send("Hi"))
    await stack.gateway.start()

    assert (await finish(client, await sending)).status == "complete"
    await aftermath(client)


async def test_a_message_that_was_never_posted_reaches_no_prompt(stack, stock, aftermath):
    sender = await stock(stack)
    client = await stack.client(sender.session)

    await sender.send("Lost?", post=False)
    await shows(client, "Lost?")

    assert said(await aftermath(client, sender)) == ["One more"]
    assert client.not_taken == {client.messages[0]["id"]: "skipped"}


@pytest.mark.extended
@pytest.mark.also_hosted
async def test_text_in_any_script_may_be_split_anywhere(stack, stock, journal, aftermath):
    utf16 = SCRIPTS.encode("utf-16-le")
    halves = [chr(int.from_bytes(utf16[at : at + 2], "little")) for at in range(0, len(utf16), 2)]
    delta = {"choices": [{"index": 0, "delta": {"content": SCRIPTS}}]}
    event = f"data: {json.dumps(delta, ensure_ascii=False)}\n\n".encode()
    script = stack.model.on(
        SCRIPTS,
        [Text(halves, pace=0.002), ToolCall("lookup", {"key": SCRIPTS})],
        [
            Text(["|"]),
            *(Raw(bytes([byte])) for byte in event.replace("\u2028".encode(), rb"\u2028")),
        ],
    )
    client = await stack.client()
    watcher = await stock(stack, client.name)

    await finish(client, await client.send(SCRIPTS))

    assert texts(client) == [SCRIPTS, f"{SCRIPTS}|{SCRIPTS}"]
    assert journal.entries("lookup")[0]["key"] == SCRIPTS
    assert said(script.requests[1]) == [SCRIPTS, SCRIPTS, f"value of {SCRIPTS}"]
    await aftermath(client, watcher)
