"""A list of deletions on the channel service, for a ledger that missed some, as a backup has."""

from contextlib import aclosing

from stepwire.channel.link import Link
from stepwire.ledger import Ledger
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import Message

CHANNEL = "stepwire:ledger:deletions"
_DELETION = "stepwire-deleted"
_OVERLAP_MS = 60_000  # servers' clocks differ, so a message may be stamped before an earlier one


async def announce_deletion(link: Link, session: str, through: str) -> None:
    data = {"session": session, "through": through}
    await link.publish(CHANNEL, [Message(name=_DELETION, data=data)])


async def repeat_deletions(link: Link, ledger: Ledger) -> None:
    """Carry out the deletions that were announced since the ledger last did so."""
    async with aclosing(link.history(CHANNEL, page_size=1)) as newest_first:
        newest = await anext(newest_first, None)
    if newest is None or newest.timestamp <= (done := await ledger.metadata.deletions_through()):
        return
    deletions: dict[str, str] = {}
    async with aclosing(link.history(CHANNEL)) as newest_first:
        async for message in newest_first:
            if message.timestamp < done - _OVERLAP_MS:
                break
            match message.data:
                case {"session": str(session), "through": str(through)}:
                    if (message.name, message.client_id) == (_DELETION, AGENT_ID):
                        deletions[session] = max(through, deletions.get(session, ""))
    had_missed_any = await ledger.repeat_erasures(deletions)
    await ledger.metadata.note_deletions_through(newest.timestamp)
    if had_missed_any:
        await ledger.purge()
