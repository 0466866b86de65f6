"""Earlier turns, written through the explicit API, which is far quicker than running workflows."""

from uuid import uuid4

from stepwire import AgentSession, Invocation
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire.wire.events import UserPart

QUESTION = "What is the weather like in Lisbon today, and should I take a coat?"
REPLY = "It is mild and dry, with a breeze from the sea, so a light jacket will do. " * 2


def question(text: str, parent: str | None) -> UserPart:
    key = str(uuid4())
    part = {"type": "text", "text": text}
    return UserPart(event_id=str(uuid4()), message_id=key, ui_id=key, part=part, parent=parent)


async def write_turns(runtime: Runtime, session_name: str, turns: int) -> str | None:
    """Fill a new session, and return the id of its last message."""
    ambient_runtime.set(runtime)
    parent = None
    for number in range(1, turns + 1):
        async with runtime.feed(session_name) as feed, AgentSession(session_name) as session:
            await feed.publish(asked := question(QUESTION, parent))
            run = session.create_run(Invocation(session_name, asked.event_id))
            await run.start()
            async with run.create_step() as step:
                await step.pipe([REPLY, f"That was turn {number}."])
            await run.end()
            parent = f"{run.id}-reply"
    return parent
