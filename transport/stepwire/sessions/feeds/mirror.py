"""A fold, with the messages that counted in it and that the ledger may not have yet."""

from dataclasses import dataclass, replace

from stepwire.fold.conversation import Conversation, Update
from stepwire.fold.rules import Verdict
from stepwire.wire.events import Answer, Output, Regenerate, UserPart
from stepwire.wire.history import Entry, is_erasure
from stepwire.wire.message import Action, Message


@dataclass(slots=True)
class _Unsaved:
    message: Message
    opens_turn: bool
    version: str
    stream: Output | None
    """The fold's own entry, which holds as much of the text as was accepted."""

    def settled(self) -> Message:
        if self.stream is None:
            return self.message
        return replace(
            self.message,
            action=Action.UPDATE,
            version=self.version,
            data=self.stream.data,
            transport=self.message.transport | {"status": self.stream.status or ""},
            codec=self.stream.codec,
        )


class Mirror:
    """Folding what it gives for saving, and then the rest of the channel, gives the same fold."""

    def __init__(self, *, keeps_unsaved: bool, saved_through: str = "") -> None:
        self.conversation = Conversation()
        self.saved_through = saved_through
        self.first_serial = self.last_serial = ""
        """Of the messages that counted and are stored."""
        self.has_gap = False
        self._keeps_unsaved = keeps_unsaved
        self._unsaved: dict[str, _Unsaved] = {}

    @property
    def backlog(self) -> int:
        return len(self._unsaved)

    def apply(self, message: Message) -> tuple[Verdict | None, Update | None]:
        state = self.conversation.state
        if is_erasure(message) and message.serial > state.last_serial:
            self._erase(message.serial)
            return None, None
        is_new = message.serial > state.last_serial
        was_at_rest = not (state.runs or state.open_message)
        verdict, update = self.conversation.apply(message)
        if update is None:
            return verdict, None
        if not is_new:
            if unsaved := self._unsaved.get(message.serial):
                unsaved.version = message.version
        elif not (isinstance(update.event, Output) and update.event.transient):
            self.first_serial, self.last_serial = (
                self.first_serial or message.serial,
                message.serial,
            )
            if self._keeps_unsaved and message.serial > self.saved_through:
                self._keep(message, update, was_at_rest)
        return verdict, update

    def settled(self) -> list[Entry]:
        """What is unsaved, up to the first stream that may still grow."""
        first_open = min(self.conversation.state.streams, default=None)
        return [
            Entry(unsaved.settled(), unsaved.opens_turn)
            for serial, unsaved in self._unsaved.items()
            if first_open is None or serial < first_open
        ]

    def mark_saved(self, serial: str) -> None:
        through = self.saved_through = max(self.saved_through, serial)
        self._unsaved = {key: item for key, item in self._unsaved.items() if key > through}

    def _keep(self, message: Message, update: Update, was_at_rest: bool) -> None:
        event, stream = update.event, None
        if isinstance(event, Output) and event.status and update.run:
            entry = update.run.transcript.entries[-1]
            stream = entry if isinstance(entry, Output) else None
        elif isinstance(event, Answer) and event.fork_ids:
            seed = {"messages": [{"codecMessageId": copy_id} for copy_id in event.fork_ids]}
            message = replace(message, data=message.data | {"forkSeed": seed})
        is_question = isinstance(event, UserPart | Regenerate) and update.run is None
        self._unsaved[message.serial] = _Unsaved(
            message, was_at_rest and is_question, message.version, stream
        )

    def _erase(self, serial: str) -> None:
        self.conversation = Conversation()
        self.conversation.state.last_serial = serial
        self.first_serial = self.last_serial = ""
        self._unsaved, self.has_gap = {}, False
