"""Reading a session's history: from the ledger as far as it goes, and then from the channel."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import NamedTuple

from stepwire.channel.link import Link
from stepwire.errors import LedgerUnavailable
from stepwire.fold.conversation import Conversation
from stepwire.fold.run import Run
from stepwire.sessions.feeds.buffer import FoldBuffer, Version
from stepwire.wire.codec import decode
from stepwire.wire.events import AgentEvent, Answer, Input, RunEnd, RunStart, UserPart
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import Message, Page, is_erasure

log = logging.getLogger(__name__)

LedgerReader = Callable[[], Awaitable[Page]]
"""Gives all that the ledger holds of one session, directly or through a gateway."""

_LEDGER_WAIT = 2.0
_OVERLAP_MS = 2000
"""How much further back to read where a message may have been overtaken by later ones."""


class Tail(NamedTuple):
    """A channel's last messages, oldest first."""

    messages: list[Message]
    reaches: bool
    """Whether the channel still goes back to the serial that was asked for."""

    def has_lost(self, seen: Version) -> bool:
        """Whether a version that was once seen is gone, other than by the session's deletion."""
        return bool(seen.serial) and not any(
            (message.serial == seen.serial and message.version >= seen.version)
            or (is_erasure(message) and message.serial > seen.serial)
            for message in self.messages
        )

    def has_lost_text(self, stored_lengths: Mapping[str, int]) -> bool:
        """Whether an open stream is shorter than it is known to have been."""
        return any(
            message.transport.get("status") == "streaming"
            and len(message.data or "") < stored_lengths[message.serial]
            for message in self.messages
            if message.serial in stored_lengths
        )


class LoadedHistory(NamedTuple):
    """What the ledger and the channel gave of a session. `saved` is None if the ledger is out."""

    saved: Page | None
    tail: Tail

    @property
    def saved_through(self) -> str:
        return self.saved.complete_through if self.saved else ""

    @property
    def messages(self) -> list[Message]:
        through = self.saved_through
        unsaved = [message for message in self.tail.messages if message.serial > through]
        return [*(self.saved.messages if self.saved else ()), *unsaved]

    def continues(self, buffer: FoldBuffer) -> bool:
        """Whether it holds all that `buffer` has folded, and nothing from before that."""
        serials = {message.serial for message in self.messages}
        oldest_saved = self.saved.messages[0].serial if self.saved and self.saved.messages else ""
        return (
            not buffer.start
            and {buffer.first_serial, buffer.last_serial} <= serials
            and oldest_saved in ("", buffer.first_serial)
            and (self.saved is None or self.saved_through >= buffer.saved_through)
        )

    def has_lost(self, seen: Version) -> bool:
        """Whether a version that was once seen is in neither the ledger nor the channel."""
        return seen.serial > self.saved_through and self.tail.has_lost(seen)

    def cut_short(self, conversation: Conversation) -> list[Run]:
        """The runs that are open where the tail begins, if the ledger goes further than that."""
        if not (self.tail.reaches and self.saved and self.saved.messages):
            return []
        if (cut := self.tail.messages[0].serial) >= self.saved.messages[-1].serial:
            return []
        ended = {e.run_id for e in map(decode, self.tail.messages) if isinstance(e, RunEnd)}
        return [
            run
            for run_id, run in conversation.runs_by_id.items()
            if run.id == run_id
            and run_id not in ended
            and run.openings[0].serial <= cut
            and (run.end is None or run.end.serial > cut)
        ]

    def is_broken(self, conversation: Conversation) -> bool:
        """Whether something was lost between the ledger and the channel, by all that shows."""
        if self.tail.reaches:
            return False
        through = self.saved_through
        for run_id, run in conversation.runs_by_id.items():
            state = conversation.state.runs.get(run_id)
            if state and not state.suspension and run.openings[-1].serial <= through:
                return True
        return not _follows_on(self.tail.messages, conversation)


async def read_tail(
    link: Link, name: str, until: str | None, back_to: str, *, is_ordered: bool
) -> Tail:
    """The channel from `back_to`, or from its last erasure if that is later.

    One that gives its messages in a region's order is read somewhat further back.
    """
    messages: list[Message] = []
    reached_at: int | None = None
    page_size = (50 if is_ordered else 200) if back_to else 1000
    async with aclosing(link.history(name, until=until, page_size=page_size)) as newest_first:
        async for message in newest_first:
            if reached_at is not None and message.timestamp < reached_at - _OVERLAP_MS:
                break
            messages.append(message)
            if reached_at is None and (message.serial <= back_to or is_erasure(message)):
                reached_at = message.timestamp
                if is_ordered:
                    break
    messages.sort(key=lambda message: message.serial)
    erasures = [index for index, message in enumerate(messages) if is_erasure(message)]
    return Tail(messages[max(erasures, default=0) :], reaches=reached_at is not None)


async def no_ledger() -> Page:
    return Page()


async def load_history(
    read_ledger: LedgerReader,
    read_back_to: Callable[[str], Awaitable[Tail]],
    first_serial: str,
    *,
    needs_ledger: bool,
    ledger_progress: Callable[[], int],
) -> LoadedHistory:
    """Read a session. Do without a ledger that is slow or out if the channel seems to have it all.

    Args:
        first_serial: That of the oldest message that the reader already knows of, if any.
        needs_ledger: Whether to insist on it, since an expired session looks like a new one.
        ledger_progress: Gives a number that grows for as long as the ledger answers.
    """
    saved = asyncio.ensure_future(read_ledger())
    try:
        if await is_ledger_out(saved, ledger_progress) and not needs_ledger:
            tail = await read_back_to("")
            has_first = not first_serial or any(m.serial == first_serial for m in tail.messages)
            if has_first and _follows_on(tail.messages, Conversation()):
                cause = saved.exception() if saved.done() else "The ledger is slow."
                log.warning("Reading a session from its channel alone. %s", cause or "")
                return LoadedHistory(None, tail)
        page = await saved
    finally:
        saved.cancel()
    return LoadedHistory(page, await read_back_to(page.complete_through))


async def is_ledger_out(reading: asyncio.Future[Page], progress: Callable[[], int]) -> bool:
    """Wait for a reading. True if it fails, or if the ledger answers nothing for a while."""
    seen = None
    while not reading.done() and seen != (seen := progress()):
        await asyncio.wait([reading], timeout=_LEDGER_WAIT)
    return not reading.done() or isinstance(reading.exception(), LedgerUnavailable)


def has_orphans(conversation: Conversation) -> bool:
    """Whether a message follows one that the conversation does not have."""
    tree = conversation.tree
    return any(node.parent and node.parent not in tree.owners for node in tree.siblings)


def _follows_on(messages: list[Message], conversation: Conversation) -> bool:
    """Whether the first of `messages` builds only on what `conversation` has."""
    for event in map(decode, messages):
        if isinstance(event, Answer) or (isinstance(event, UserPart) and event.run_id):
            return event.run_id in conversation.runs_by_id
        if isinstance(event, AgentEvent) and event.sender != AGENT_ID:
            continue
        if isinstance(event, Input | RunStart):
            return not event.parent or event.parent in conversation.tree.owners
        if isinstance(event, AgentEvent):
            return event.run_id in conversation.runs_by_id
    return True
