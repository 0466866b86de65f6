"""A relay's retention, with a real worker and ledger."""

from datetime import timedelta

from stepwire import AgentSession
from tests.integration.ledger.support import write_turns
from tests.integration.relay.support import KEY, ServedRelay, eventually
from tests.support import texts


def brief_relay(stack):
    """A relay that keeps next to nothing, in place of the stack's own."""
    relay = ServedRelay(f"sqlite:///{stack.directory}/brief.db", retention=timedelta(seconds=0.1))
    stack.env |= {"STEPWIRE_RELAY_URL": relay.url, "STEPWIRE_KEY": KEY}
    return relay


async def until_expired(relay, session):
    async def expired():
        return not await relay.history(session)

    await eventually(expired)


async def until_kept(relay, session):
    async def judged():
        return await relay.metric("unsaved_channels") or not await relay.history(session)

    await eventually(judged)
    assert await relay.history(session)


async def test_a_message_outlasts_the_retention_while_the_worker_is_frozen(start_stack):
    stack = await start_stack("tests.apps.agents:agent", workers=0, gateways=0)
    stack.model.on("Hello", "Hi.")
    stack.model.on("Still there?", "Yes.")
    with brief_relay(stack) as relay:
        worker = await stack.add_worker()
        await stack.add_gateway()
        client = await stack.client()
        await client.wait(await client.send("Hello"))
        await until_expired(relay, client.name)

        await worker.freeze()
        run = await client.send("Still there?")
        await until_kept(relay, client.name)
        await worker.thaw()
        await client.wait(run)
        await until_expired(relay, client.name)

        fresh = await stack.client(client.name)
        assert texts(fresh) == ["Hello", "Hi.", "Still there?", "Yes."]
        assert not fresh.incomplete


async def test_the_next_process_reports_a_save_that_the_relay_never_heard_of(
    start_stack, monkeypatch
):
    stack = await start_stack()
    with brief_relay(stack) as relay:
        with monkeypatch.context() as patch:
            patch.setattr("stepwire.sessions.feeds.saved_feed.SAVED", "lost-on-the-way")
            await write_turns(stack.settings, "test:chat", 1)
        await until_kept(relay, "test:chat")

        async with AgentSession("test:chat", settings=stack.settings) as session:
            await session._feed.save()
        await until_expired(relay, "test:chat")
