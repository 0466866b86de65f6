"""The kit's stacks: in process, shared, and what becomes of a test's patches."""

import os
from unittest import mock

import pytest
from openai import AsyncOpenAI

from stepwire import Caller, ConfigurationError, StepwireError
from stepwire_temporal.testing import Stack
from stepwire_temporal.testing.model import ToolCall
from tests.integration.kit import shop
from tests.support import texts

SHOP = "tests.integration.kit.shop"
shared = pytest.mark.stack(f"{SHOP}:agent", shared=True)


@pytest.fixture
def stack_defaults():
    """The kit's own, as its users have them."""
    return {}


async def fake_bank(amount):
    return f"pretended to refund {amount}"


async def refund(stack):
    stack.model.on("Refund", ToolCall("refund", {"amount": 5}), lambda asked: asked.tool_results)
    client = await stack.client()
    await client.wait(await client.send("Refund"))
    await stack.assert_agreement(client)
    return texts(client)[-1]


@pytest.mark.stack(f"{SHOP}:agent", in_process=True)
async def test_in_process_a_patch_reaches_the_app(stack, monkeypatch, journal):
    monkeypatch.setenv("BANK", "a test bank")
    assert "refunded by a test bank" in await refund(stack)
    monkeypatch.setattr(shop, "call_bank", fake_bank)
    assert "pretended to refund 5" in await refund(stack)
    assert [entry["pid"] for entry in journal.entries("bank")] == [os.getpid()]


@pytest.mark.stack(shop.greeter)
async def test_an_app_object_runs_in_process_with_its_workflow_patched(stack, monkeypatch):
    monkeypatch.setattr(shop, "GREETING", "Patched.")
    client = await stack.client()
    await client.wait(await client.send("Hi"))
    assert texts(client) == ["Hi", "Patched."]


async def test_in_process_a_service_stops_and_starts_and_cannot_be_killed(start_stack):
    stack = await start_stack(
        shop.agent,
        authorize=lambda request, _: Caller("ann") if "x-ann" in request.headers else None,
    )
    for fault in (stack.worker.kill, stack.gateway.freeze, stack.relay.restart):
        with pytest.raises(ConfigurationError, match="in_process=False"):
            await fault()
    with pytest.raises(ConfigurationError, match="in_process=False"):
        await stack.add_worker("--drain=1s")
    with pytest.raises(ConfigurationError, match="already has this process's environment"):
        await start_stack(shop.agent)
    with pytest.raises(StepwireError, match="no access"):
        await stack.client()

    for service in (stack.worker, stack.gateway, stack.relay):
        await service.stop()
        assert not service.running
    for service in (stack.relay, stack.gateway, stack.worker):
        await service.start()

    client = await stack.client(headers={"x-ann": "1"})
    assert (await client.wait(await client.send("Hi"))).status == "complete"


async def test_in_process_no_real_service_is_reached_and_the_environment_comes_back(
    stepwire_temporal_server, monkeypatch
):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("ABLY_API_KEY", "real.key:secret")
    older, elsewhere = AsyncOpenAI(api_key="x"), AsyncOpenAI(api_key="x", base_url="http://[::1]:9")
    before = dict(os.environ)

    async with Stack(shop.agent, workers=0, gateways=0, temporal=stepwire_temporal_server) as stack:
        assert "ABLY_API_KEY" not in os.environ
        assert (older.base_url, elsewhere.base_url.port) == (f"{stack.model.url}/", 9)
        question = [{"role": "user", "content": "Hi"}]
        async with await older.chat.completions.create(model="m", messages=question, stream=True):
            assert [request.prompt for request in stack.model.requests] == ["Hi"]

    assert os.environ == before
    assert older.base_url.host == "api.openai.com"


@pytest.mark.parametrize(
    "patch",
    [
        lambda monkeypatch: monkeypatch.setattr(shop, "call_bank", fake_bank),
        lambda monkeypatch: monkeypatch.setattr(f"{SHOP}.call_bank", fake_bank),
        lambda monkeypatch: monkeypatch.delattr(shop, name="call_bank"),
        lambda monkeypatch: monkeypatch.setitem(vars(shop), "call_bank", fake_bank),
        lambda _: mock.patch(f"{SHOP}.call_bank").start(),
        lambda _: mock.patch.object(shop, "call_bank")(lambda fake: None)(),
        lambda _: mock.patch.dict(vars(shop), call_bank=fake_bank).start(),
    ],
)
@shared
async def test_real_processes_refuse_a_patch_that_would_miss_them(stack, monkeypatch, patch):
    real = shop.call_bank
    with pytest.raises(ConfigurationError, match=r"call_bank cannot reach .* in_process=True"):
        patch(monkeypatch)
    assert shop.call_bank is real


@shared
async def test_they_refuse_a_variable_that_comes_too_late(stack, monkeypatch):
    with pytest.raises(ConfigurationError, match=r"BANK cannot reach .* env="):
        monkeypatch.setenv("BANK", "a test bank")
    monkeypatch.setenv("STEPWIRE_KEY", stack.env["STEPWIRE_KEY"])  # for the test's own sessions
    monkeypatch.setattr(stack, "session_name", lambda: "test:mine")
    assert "the real bank" in await refund(stack)


async def test_they_do_not_start_under_an_earlier_patch(start_stack, monkeypatch):
    nothing = {"app": f"{SHOP}:agent", "workers": 0, "gateways": 0}
    with mock.patch.object(shop, "call_bank", fake_bank):
        with pytest.raises(ConfigurationError, match=r"shop\.call_bank cannot reach"):
            await start_stack(**nothing)
        assert (await start_stack(**nothing, local_patches=True)).relay.running
    assert (await start_stack(**nothing)).relay.running


@pytest.mark.extended
async def test_a_shared_stack_is_whole_again_for_each_use(stepwire_temporal_server):
    async with Stack(f"{SHOP}:agent", temporal=stepwire_temporal_server) as stack:
        gateway = stack.gateway.pid
        async with stack.shared() as first:
            first.model.on("Hi", "Scripted by the first.")
            added = await first.add_worker()
            await first.worker.kill()
            await first.relay.freeze()
        assert not added.running

        async with stack.shared() as second:
            client = await second.client()
            await client.wait(await client.send("Hi"))
            assert texts(client) == ["Hi", "OK."]
            assert (second.workers, second.gateway.pid) == ([stack.worker], gateway)


async def test_stacks_are_shared_only_if_their_options_and_variables_agree(
    start_stack, monkeypatch
):
    first, again = await start_stack(shared=True), await start_stack(shared=True)
    other, unshared = await start_stack(shared=True, hosted=True), await start_stack()
    monkeypatch.setenv("BANK", "a test bank")
    later = await start_stack(shared=True)
    assert first.relay is again.relay
    assert first.relay not in (other.relay, unshared.relay, later.relay)
    with pytest.raises(ConfigurationError, match="drop shared=True"):
        await start_stack(shop.agent, shared=True)
