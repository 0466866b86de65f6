"""How much of a channel is past its retention."""

from dataclasses import dataclass

from stepwire.fold.rules import COUNT, Rules
from stepwire.relay.history import History
from stepwire.relay.records import Cut, Stored, spell
from stepwire.relay.state import Tail
from stepwire.wire.events import Cancel, Malformed
from stepwire.wire.message import Message


@dataclass(slots=True)
class Expiry:
    """What may be removed from a channel."""

    boundary: str = ""
    """The start of the last turn before which everything may go."""
    is_total: bool = False
    """Whether that last turn may go too, unless its run is still open."""
    awaits_ledger: bool = False
    """Whether more could go if the ledger had it."""
    first_unsaved: str = ""
    """The first message that may go though the ledger lacks it."""


async def find_expiry(
    history: History, tail: Tail, cutoff: int, saved: str | None, unsaved_cutoff: int
) -> Expiry:
    """Read up to the first message that must stay.

    Args:
        cutoff: The position before which a message has expired.
        saved: The serial up to which the ledger has the channel, or None to go by age alone.
        unsaved_cutoff: The position before which a message no longer waits for the ledger.
    """
    expiry, rules = Expiry(), Rules()
    async for stored in history.scan():
        serial = stored.message["serial"]
        version = tail.open.get(serial, stored).version
        if stored.cut == Cut.NEW_TURN:
            expiry.boundary = serial
        if version >= spell(cutoff):
            return expiry
        if saved is not None and _belongs_in_ledger(stored, rules) and serial > saved:
            if version >= spell(unsaved_cutoff):
                expiry.awaits_ledger = True
                return expiry
            expiry.first_unsaved = expiry.first_unsaved or serial
    expiry.is_total = True
    return expiry


def _belongs_in_ledger(stored: Stored, rules: Rules) -> bool:
    """The ledger takes what counts. Not knowing the turns that have expired, this errs to yes."""
    event, verdict = rules.apply(Message.from_ably(stored.message))
    if isinstance(event, Cancel):  # one that came too late is common, and no save follows it
        return verdict is COUNT
    return not isinstance(event, Malformed | None)
