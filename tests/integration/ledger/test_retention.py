"""A relay's retention, with a real worker and ledger."""

from stepwire import AgentSession
from tests.integration.ledger.support import brief_relay, until_expired, until_kept, write_turns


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
