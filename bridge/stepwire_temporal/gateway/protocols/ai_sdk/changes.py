"""Which parts of a reply have changed, found at a cost that does not grow with the reply."""

from collections import defaultdict

from stepwire.fold.transcript import Slot
from stepwire.wire.events import Output, UserPart
from stepwire_temporal.gateway.protocols.ai_sdk.messages import Item, Reply, item_of


class Changes:
    """Follows a reply from now on, for as long as its parts change in place or join its end."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._drafts = reply.run.transcript.drafts
        self._entry_count = len(reply.run.transcript.entries)
        self._lengths: list[int] = []
        """How many parts each message had."""
        self._places: dict[Slot, int] = {}
        self._unsettled: list[Slot] = []
        """The parts that can change with no entry that names them."""
        self._named: dict[str, list[Slot]] = defaultdict(list)
        """The tool calls and data parts, by their ids."""
        self._take_added()

    def take(self) -> list[Item] | None:
        """The parts that may have changed, and then the new ones. None if it has lost track."""
        transcript = self._reply.run.transcript
        entries = transcript.entries[self._entry_count :]
        lengths = [len(draft.slots) for draft in self._reply.drafts]
        is_rebuilt = transcript.drafts is not self._drafts
        if is_rebuilt or lengths[: len(self._lengths[:-1])] != self._lengths[:-1]:
            return None
        self._entry_count += len(entries)
        changed = dict.fromkeys(self._unsettled)
        for entry in entries:
            if isinstance(entry, UserPart):
                return None
            for name in (entry.call_id, entry.codec.get("id") if isinstance(entry, Output) else ""):
                changed |= dict.fromkeys(self._named.get(name or "", ()))
        self._unsettled = [*filter(_is_unsettled, changed)]
        in_order = sorted(changed, key=self._places.__getitem__)
        return [*map(item_of, (*in_order, *self._take_added()))]

    def _take_added(self) -> list[Slot]:
        drafts, added = self._reply.drafts, []
        known = dict(enumerate(self._lengths))
        for index, draft in enumerate(drafts):
            if draft.role == "assistant":
                added += draft.slots[known.get(index, 0) :]
        self._lengths = [len(draft.slots) for draft in drafts]
        self._unsettled += filter(_is_unsettled, added)
        for slot in added:
            self._places[slot] = len(self._places)
            if name := slot.part.get("toolCallId") or slot.part.get("id"):
                self._named[name].append(slot)
        return added


def _is_unsettled(slot: Slot) -> bool:
    """A stream grows, and a call that has no result is the browser's while its run waits."""
    is_streaming = slot.source is not None and slot.source.status == "streaming"
    return is_streaming or slot.part.get("state") == "input-available"
