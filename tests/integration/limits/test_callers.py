"""Each limit on a caller or a session, set low so that a few requests reach it."""

import asyncio
import base64
import inspect
import os
import time
from contextlib import aclosing
from dataclasses import replace

import pytest

from stepwire import Caller, GatewayError, LimitExceeded, Limits
from stepwire_temporal import tool
from stepwire_temporal.gateway.sessions import Sessions
from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.apps.agents import agent
from tests.e2e.docs.test_docs import python_examples
from tests.integration.threads.support import asking, authorize, http
from tests.support import eventually, publish_only, said, texts

ANN, BOB = {"x-user": "ann"}, {"x-user": "bob"}


@pytest.fixture
def limited(start_stack):
    async def start(app=agent, *, authorize=authorize, gateways=1, workers=1, **limits):
        env = {f"STEPWIRE_LIMIT_{name.upper()}": str(value) for name, value in limits.items()}
        options = {"authorize": authorize, "gateways": gateways, "workers": workers}
        return await start_stack(app, env=env, **options)

    return start


async def test_a_full_queue_refuses_at_every_gateway_and_no_model_reads_the_message(limited):
    stack = await limited(queued_messages=1, gateways=2)
    stack.model.on("First", [gate := Gate(), "One."])
    stack.model.on("Second", "Two.")
    last = stack.model.on("Last", "Three.")
    ann = await stack.client(headers=ANN)
    bob = await stack.client(ann.name, headers=BOB, gateway=stack.gateways[1])
    await ann.send("First")
    queued = await ann.send("Second")

    with pytest.raises(GatewayError, match=r"queue is full.*HTTP 429; try again in 5 s"):
        await bob.send("Too many")
    async with http(stack, "ann") as api:
        # As the stock client does, which withdraws nothing.
        body = {"sessionName": ann.name, "inputEventId": await publish_only(ann, "Also")}
        assert (await api.post("/api/chat", json=body)).status_code == 429
        refusal = await api.post(f"/threads/{ann.name}/runs", json={"input": asking("Never")})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")

    gate.open()
    await ann.wait(queued)
    await bob.wait(await bob.send("Last"))
    assert [*bob.not_taken.values()] == ["refused", "refused"]
    assert said(last.requests[0]) == ["First", "One.", "Second", "Two.", "Last"]


async def test_messages_that_come_at_once_cannot_pass_the_limits_with_no_worker(limited):
    stack = await limited(workers=0)
    limits = Limits(queued_messages=1, open_runs=3)
    sessions = Sessions(replace(agent, task_queue=stack.task_queue), limits=limits)

    async def send(name, message_id):
        async with sessions.open(name, Caller("ann")) as session:
            return await session.send("Hi", message_id=message_id)

    async def accepted(names):
        sending = (send(name, f"{number}") for number, name in enumerate(names))
        results = await asyncio.gather(*sending, return_exceptions=True)
        assert {type(each) for each in results if isinstance(each, Exception)} == {LimitExceeded}
        return [number for number, each in enumerate(results) if not isinstance(each, Exception)]

    try:
        first, _ = await accepted([full := stack.session_name()] * 5)
        assert len(await accepted([stack.session_name() for _ in range(4)])) == 1
        await send(full, f"{first}")  # a repeat is no new message
    finally:
        await sessions.aclose()


async def test_a_burst_starts_its_runs_in_turn_and_another_caller_goes_ahead(limited):
    stack = await limited(workers=0)
    started = []

    async with Sessions(replace(agent, task_queue=stack.task_queue)) as sessions:

        async def send(user):
            await sessions.send(stack.session_name(), "Hi", caller=Caller(user))
            started.append(user)

        burst = [asyncio.create_task(send("ann")) for _ in range(30)]
        await eventually(lambda: started)
        await send("bob")
        for each in burst:
            each.cancel()
        await asyncio.gather(*burst, return_exceptions=True)
    assert started.index("bob") < 25


async def test_open_runs_are_each_callers_own_and_a_stop_or_a_suspension_frees_one(limited):
    stack = await limited(open_runs=1)
    stack.model.on("Wait", Hang())
    stack.model.on("Refund", ToolCall("refund", {"order": "1"}))
    stack.model.on("Hi", "Hello.")
    one, two, bob = [await stack.client(headers=headers) for headers in (ANN, ANN, BOB)]
    waiting = await one.send("Wait")

    with pytest.raises(GatewayError, match="Too many replies are in progress"):
        await two.send("Hi")
    async with http(stack, "ann") as api:
        body = {"input": asking("Hi"), "if_not_exists": "create"}
        assert (await api.post("/threads/test:new/runs", json=body)).status_code == 429
        assert (await api.get("/threads/test:new")).status_code == 404
    await bob.wait(await bob.send("Hi"))
    await one.cancel()
    await one.wait(waiting)
    assert (await one.wait(await one.send("Refund"))).status == "suspended"
    assert (await two.wait(await two.send("Hi"))).status == "complete"


@pytest.mark.extended
@pytest.mark.parametrize("authorize", [authorize, None], ids=["known", "anonymous"])
async def test_only_messages_that_overlap_count_against_the_rate(limited, authorize):
    stack = await limited(messages_per_minute=1, authorize=authorize)
    stack.model.on("Hi", "Hello.")
    stack.model.on("Wait", Hang())
    ann, bob = await stack.client(headers=ANN), await stack.client(headers=BOB)
    for _ in range(3):
        await ann.wait(await ann.send("Hi"))

    for client in (ann, bob):
        await client.send("Wait")
        await client.send("Hi")
        with pytest.raises(GatewayError, match="Too many messages") as refusal:
            await client.send("Hi")
        assert 0 < refusal.value.retry_after <= 60


@pytest.mark.extended
async def test_a_caller_who_was_told_to_wait_gets_no_run_when_their_last_one_ends(limited):
    stack = await limited(messages_per_minute=1)
    stack.model.on("Wait", [gate := Gate(), "Done."])
    ann = await stack.client(headers=ANN)
    await ann.send("Wait")
    last = await ann.send("Hi")
    with pytest.raises(GatewayError, match="Too many messages"):
        await ann.send("Hi")

    gate.open()
    await ann.wait(last)

    with pytest.raises(GatewayError, match="Too many messages"):
        await ann.send("Hi")


async def test_steers_are_limited_on_the_channel_and_at_the_gateway(limited):
    stack = await limited(steers_per_minute=1)
    script = stack.model.on("Work", [gate := Gate(), "Working."])
    steered = stack.model.on("By HTTP", "Noted.")
    ann = await stack.client(headers=ANN)
    run_id = await ann.send("Work")
    await script.wait_for_request()
    await ann.until(lambda: ann.runs)

    await ann.steer("By channel")
    with pytest.raises(LimitExceeded, match="Too many steers") as refusal:
        await ann.steer("Refused")
    assert 0 < refusal.value.retry_after <= 60
    async with http(stack, "ann") as api:
        for text, status in (("By HTTP", 200), ("Refused", 429)):
            response = await api.post("/api/steer", json={"sessionName": ann.name, "text": text})
            assert response.status_code == status

    gate.open()
    await ann.wait(run_id)
    assert "Refused" not in [*texts(ann), *said(steered.requests[0])]


@pytest.mark.extended
async def test_a_flood_of_requests_is_refused_but_not_a_stop_nor_another_caller(limited):
    stack = await limited(requests_per_second=1)
    stack.model.on("Wait", Hang())
    ann = await stack.client(headers=ANN)
    run_id, query = await ann.send("Wait"), {"sessionName": ann.name}
    await ann.until(lambda: ann.runs)

    async with http(stack, "ann") as api, http(stack, "bob") as other:
        flood = [asyncio.create_task(api.get("/api/token", params=query)) for _ in range(30)]
        for answered in asyncio.as_completed(flood):
            if (response := await answered).status_code == 429:
                break
        assert response.json() == {"error": "Too many requests: the limit is 1 a second."}
        assert int(response.headers["retry-after"]) >= 1

        # Each of these is past the rate, though only the first has anything left to stop.
        await ann.cancel()
        cancel_id = next(reversed(ann._conversation.received))
        stops = await asyncio.gather(
            *(api.post("/api/chat", json=query | {"inputEventId": cancel_id}) for _ in range(6)),
            api.post("/api/stop", json=query | {"reason": "Enough"}),
            api.post(f"/threads/{ann.name}/runs/{run_id}/cancel"),
        )
        assert {each.status_code for each in stops} <= {200, 202, 204, 409}
        assert (await ann.wait(run_id)).status == "cancelled"
        assert (await other.get("/api/token", params=query)).status_code == 200
        await asyncio.gather(*flood)


async def test_a_session_holds_only_so_many_files_and_exports_them_whole(limited):
    stack = await limited(session_files=2, session_file_bytes=300_000, workers=0)
    ann, large = await stack.client(headers=ANN), os.urandom(200_000)
    part = await ann.upload(large, "image/png")

    with pytest.raises(GatewayError, match=r"300,000 bytes.*HTTP 413"):
        await ann.upload(os.urandom(200_000), "image/png")
    await ann.upload(b"", "text/plain")
    with pytest.raises(GatewayError, match="at most 2 files"):
        await ann.upload(b"third", "text/plain")
    assert await ann.upload(large, "image/png") == part

    async with http(stack, "ann") as api:
        response = await api.get("/api/session", params={"sessionName": ann.name})
    files = response.json()["files"]
    assert response.headers["transfer-encoding"] == "chunked"
    assert (len(files), base64.b64decode(files[part["url"]]["base64"])) == (2, large)
    assert await ann.download(part["url"]) == large


@pytest.mark.extended
async def test_the_manuals_examples(limited):
    manual = {}
    for example in python_examples("docs/limits.md"):
        exec(example, manual)
    stack = await limited(open_runs=1)
    stack.model.on("First", [gate := Gate(), "One."])
    stack.model.on("Second", "Two.")
    ann = await stack.client(headers=ANN)
    await ann.send("First")

    sending = asyncio.create_task(manual["send_patiently"](ann, "Second"))
    await ann.until(lambda: ann.not_taken)
    gate.open()
    await ann.wait(await sending)

    assert texts(ann)[-2:] == ["Second", "Two."]
    async with aclosing(manual["gateway_for_batches"](replace(agent, authorize=authorize))) as own:
        assert own.sessions.quotas.limits.open_runs == 500


@pytest.mark.extended
async def test_the_log_names_an_async_tool_that_blocks_and_its_line(start_stack, caplog):
    lines = []

    def is_logged():
        return any("loop is blocked by slow_lookup" in each for each in caplog.messages)

    @tool
    async def slow_lookup() -> str:
        """Blocks until that has been noticed."""
        give_up_at = time.monotonic() + 5
        lines.append(inspect.currentframe().f_lineno + 1)
        any(time.sleep(0.05) or is_logged() or time.monotonic() > give_up_at for _ in range(999))
        return "found"

    stack = await start_stack(replace(agent, tools=[slow_lookup]))
    stack.model.on("Look", ToolCall("slow_lookup"), "Done.")
    await (await stack.client()).send("Look")

    await eventually(lambda: lines)
    assert f"blocked by slow_lookup at {__file__}:{lines[0]}" in caplog.text
