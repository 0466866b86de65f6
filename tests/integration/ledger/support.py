import sqlite3
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from itertools import count

import httpx

from stepwire import AgentSession, Invocation
from stepwire.channel.connection import Connection
from stepwire.channel.tokens import caller_token
from stepwire.fold.conversation import Conversation
from stepwire.ledger import Ledger
from stepwire.sessions.feeds.feed import Feed
from stepwire.wire.events import Answer, UserPart
from stepwire.wire.identity import Caller
from tests.integration.relay.support import KEY, ServedRelay
from tests.support import eventually
from tests.support import texts as texts_of

__all__ = ["texts_of"]


@asynccontextmanager
async def closing_ledger(url):
    ledger = Ledger(url)
    try:
        yield ledger
    finally:
        await ledger.close()


def fold(messages, **options):
    conversation = Conversation(**options)
    for message in messages:
        conversation.apply(message)
    return conversation


async def until_saved(stack, client):
    """Viewers see a run's end a moment before the ledger has it."""
    serial = client._feed._buffer.last_serial
    query = "SELECT complete_through >= ? FROM stepwire_sessions WHERE session = ?"
    with closing(sqlite3.connect(stack.directory / "ledger.db")) as database:
        await eventually(
            lambda: database.execute(query, (serial, client.name)).fetchall() == [(1,)]
        )


async def on_relay(stack, method, path):
    key = tuple(stack.env["STEPWIRE_KEY"].split(":"))
    async with httpx.AsyncClient(base_url=stack.relay.url, auth=key) as http:
        return (await http.request(method, f"/channels/{path}")).raise_for_status()


async def expire(stack, session):
    """Leave the channel as its retention would."""
    await on_relay(stack, "DELETE", session)


async def write_turns(settings, session, turns, *, first=0, padding="", extra=(), varied=False):
    """A long conversation, quickly: through the explicit API, with no workflow and no model."""

    async def token():
        return caller_token(settings.require_channel(), Caller("ada"), session)

    connection, ids = Connection(token), (f"event-{n}" for n in count(first * 2))
    browser = Feed(connection, session)

    async def serve(event, chunks):
        await browser.publish(event)
        run = agent.create_run(Invocation(session, event.event_id))
        await run.start()
        async with run.create_step() as step:
            await step.pipe(chunks)
        return run

    async with AgentSession(session, settings=settings) as agent:
        parent = next((message["id"] for message in agent._feed.conversation.messages[-1:]), None)
        for n in range(first, first + turns):
            part = {"type": "text", "text": f"Question {n}"}
            key, call = f"question-{n}", {"toolCallId": f"call-{n}", "toolName": "refund"}
            asked = UserPart(
                event_id=next(ids), message_id=key, ui_id=key, part=part, parent=parent
            )
            chunks = [f"Answer {n}{padding}", *extra]
            if varied and n % 7 == 3:
                request = {"type": "tool-approval-request", "approvalId": f"approval-{n}"}
                run = await serve(
                    asked, [{"type": "tool-input-available", "input": {}} | call, request | call]
                )
                await run.suspend()
                reply = f"{run.id}-reply"
                asked = Answer(
                    event_id=next(ids),
                    message_id=reply,
                    parent=reply,
                    run_id=run.id,
                    call_id=call["toolCallId"],
                    decision="approved",
                )
                chunks.insert(0, {"type": "tool-output-available", "output": n} | call)
                run._release()
            run = await serve(asked, chunks)
            await run.end()
            run._release()
            parent = f"{run.id}-reply"
    await connection.close()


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
