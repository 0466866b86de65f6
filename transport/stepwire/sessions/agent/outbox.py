"""A step's write path: the first token goes at once, and what comes meanwhile is merged."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from stepwire.errors import ChannelUnavailable, Refused
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.codec import encode
from stepwire.wire.events import Output, StepEnd
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action, Headers, Message, checked_size
from stepwire.wire.values import File

MAX_APPEND_LENGTH = 12_000
"""In characters: at four bytes each, an append and its headers still fit one publish."""
_MAX_BATCH_MESSAGES = 10
_MAX_BACKLOG = 256


@dataclass(eq=False)
class Stream:
    """A growing message. Every change repeats the headers of `message`."""

    message: Message
    size: int = 0
    sent: list[str] = field(default_factory=list)
    in_doubt: bool = False
    """Whether an append went unacknowledged, so that it may yet land out of order."""


@dataclass
class _Batch:
    messages: list[Message]
    size: int


@dataclass
class _Append:
    stream: Stream
    text: str


@dataclass
class _Change:
    """The close of a stream or, with the status `streaming`, its repair."""

    stream: Stream
    status: str
    codec: Headers
    text: str | None = None
    """In place of all that the stream had."""


_Write = _Batch | _Append | _Change | File


class Outbox:
    """A queue of writes, sent one at a time. The first failure ends it and calls `on_failure`."""

    def __init__(self, feed: SavedFeed, on_failure: Callable[[], None]) -> None:
        self.failure: Exception | None = None
        self._feed = feed
        self._on_failure = on_failure
        self._queue: deque[_Write] = deque()
        self._idle = asyncio.Event()
        self._idle.set()
        self._sending: tuple[_Write, asyncio.Future[Any]] | None = None
        self._last_serial = ""

    @property
    def full(self) -> bool:
        return len(self._queue) >= _MAX_BACKLOG

    def publish(self, event: Output | StepEnd) -> Message:
        message = encode(event)
        size = checked_size(message)
        last = self._queue[-1] if self._queue else None
        if (
            isinstance(last, _Batch)
            and last.size + size <= MAX_PUBLISH_BYTES
            and len(last.messages) < _MAX_BATCH_MESSAGES
            and not (message.ephemeral or last.messages[0].ephemeral)
        ):
            last.messages.append(message)
            last.size += size
        else:
            self._enqueue(_Batch([message], size))
        return message

    def open(self, output: Output) -> Stream:
        return Stream(self.publish(output))

    def append(self, stream: Stream, text: str) -> None:
        stream.size += len(text.encode())
        last = self._queued_append(stream)
        if last and len(last.text) + len(text) <= MAX_APPEND_LENGTH:
            last.text += text
        else:
            self._enqueue(_Append(stream, text))

    def close(self, stream: Stream, status: str, codec: Headers) -> None:
        # Stock readers take no text from the append that closes a stream.
        self._enqueue(_Change(stream, status, codec))

    def close_as(self, stream: Stream, text: str, codec: Headers) -> None:
        """Complete a stream with `text` in place of all that it had."""
        self._enqueue(_Change(stream, "complete", codec, text))

    def keep(self, file: File) -> None:
        """Store a file ahead of the message that refers to it."""
        self._enqueue(file)

    async def flush(self) -> None:
        """Wait until all that was queued is stored, and its messages are in the fold."""
        with self._feed.reading_tokens():
            while not self._idle.is_set():
                await self._idle.wait()
        if self.failure:
            raise self.failure
        await self._feed.reach(self._last_serial)

    def discard(self) -> None:
        """Give up on whatever has not been sent."""
        self._queue.clear()
        if self._sending:
            self._sending[1].cancel()

    def _queued_append(self, stream: Stream) -> _Append | None:
        for write in reversed(self._queue):
            if not isinstance(write, _Append):
                return None
            if write.stream is stream:
                return write
        return None

    def _enqueue(self, write: _Write) -> None:
        if self.failure is None:
            self._queue.append(write)
            if self._idle.is_set():
                self._idle.clear()
                # Not at once, so that the tokens of one read are merged.
                asyncio.get_running_loop().call_soon(self._send_next)

    def _send_next(self) -> None:
        """By callbacks, since a task would cost more than a token's append does."""
        if not self._queue:
            self._idle.set()
            return
        write = self._queue.popleft()
        sent = asyncio.ensure_future(self._send(write))
        sent.add_done_callback(self._note_sent)
        self._sending = write, sent

    def _note_sent(self, sent: asyncio.Future[Any]) -> None:
        assert self._sending is not None
        (write, _), self._sending = self._sending, None
        error = None if sent.cancelled() else sent.exception()
        if isinstance(error, ChannelUnavailable) and isinstance(write, _Append):
            write.stream.in_doubt = True
            self._queue.appendleft(_Change(write.stream, "streaming", {}))
        elif isinstance(error, Exception):
            self.failure = error
            self._queue.clear()
            self._on_failure()
        elif isinstance(write, _Append) and not sent.cancelled():
            self._feed.note_appended(write.stream.message.serial, len(write.text))
        self._send_next()

    def _send(self, write: _Write) -> Awaitable[object]:
        if isinstance(write, _Append):
            write.stream.sent.append(write.text)
            return self._feed.append(write.stream.message, write.text)
        if isinstance(write, _Change):
            return self._send_change(write)
        if isinstance(write, _Batch):
            return self._send_batch(write.messages)
        return self._feed.keep(write)

    async def _send_batch(self, messages: list[Message]) -> None:
        for message, serial in zip(messages, await self._feed.send(messages), strict=True):
            message.serial = serial
            if not message.ephemeral:
                self._last_serial = serial

    async def _send_change(self, change: _Change) -> None:
        stream, feed = change.stream, self._feed
        message = replace(
            stream.message,
            transport=stream.message.transport | {"status": change.status},
            codec=stream.message.codec | change.codec,
        )
        if change.text is None and not stream.in_doubt:
            with suppress(ChannelUnavailable):
                return await self._publish(replace(message, action=Action.APPEND, data=""))
        # Appending again could double the text. Its whole is safe to send any number of times.
        text = "".join(stream.sent) if change.text is None else change.text
        whole = replace(message, action=Action.UPDATE, data=text)
        try:
            return await feed.with_retries(lambda: self._publish(whole))
        except Refused:
            await feed.refresh()
            if change.status == "streaming" or whole.serial in feed.conversation.state.streams:
                raise

    async def _publish(self, change: Message) -> None:
        await (await self._feed.sync()).publish(self._feed.name, [change])
