"""What hosted Ably does differently, as its documentation describes it."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from stepwire.relay.limits import RateLimit
from stepwire.relay.protocol import Json, Rejection
from stepwire.relay.records import Publish, PublishResult
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

T = TypeVar("T")

RATE = 50
MAX_CHANNELS = 200
IDEMPOTENCY_S = 120
REGION_DELAY_S = 0.06
"""How long a message takes between two regions. Each connection is in a region of its own."""
NAMESPACES = ("stepwire", "chat", "test")
"""Those with the mutableMessages rule by default: ours, the examples' and the test kit's."""
_ROLLUP_WINDOWS = {str(ms): ms / 1000 for ms in range(501)}
_EXTRAS = {"ai", "ephemeral", "headers", "push", "ref", "privileged"}


def without_serials(message: Json) -> Json:
    return {name: value for name, value in message.items() if name not in ("serial", "version")}


class HostedLimits:
    """Hosted Ably's rates and namespace rules."""

    def __init__(self, namespaces: Collection[str] = ()) -> None:
        self._namespaces = frozenset(namespaces or NAMESPACES)
        self._connections = RateLimit(RATE, RATE)
        self._channels = RateLimit(RATE, RATE)
        self.deliveries = RateLimit(RATE, RATE)

    def has_serials(self, channel: str) -> bool:
        """Whether the channel's namespace has the mutableMessages rule."""
        return channel.partition(":")[0] in self._namespaces

    def admit_bounded_history(self, channel: str) -> None:
        """Any such request may reach the wrong region. Here, the channel's name says which do."""
        if channel.endswith("-elsewhere"):
            raise Rejection(40024, "This region does not know where that attachment began.")

    def admit(self, publish: Publish) -> None:
        count = len(publish.messages)
        if any(message.get("extras", {}).keys() - _EXTRAS for message in publish.messages):
            raise Rejection(40032, f"extras may hold only {', '.join(sorted(_EXTRAS))}.")
        if not self.has_serials(publish.channel):
            if publish.messages[0]["action"]:
                raise Rejection(93002, "This namespace lacks the mutableMessages rule.")
            answer = publish.answer
            publish.answer = lambda outcome: answer(
                outcome if isinstance(outcome, Rejection) else [None] * count
            )
        if publish.connection and not self._connections.take(publish.connection, count):
            raise Rejection(42911, f"A connection publishes at most {RATE} messages a second.")
        if not self._channels.take(publish.channel, count):
            raise Rejection(42913, f"A channel carries at most {RATE} messages a second.")

    def forget_full(self) -> None:
        for limit in (self._connections, self._channels, self.deliveries):
            limit.forget_full()


class RegionDelay(Generic[T]):
    """What is on its way to one subscriber from other regions, in the order of its sending."""

    def __init__(self, arrive: Callable[[T], None]) -> None:
        self._arrive = arrive
        self._pending: deque[tuple[float, T]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def oldest(self) -> T | None:
        return self._pending[0][1] if self._pending else None

    def send(self, item: T) -> None:
        self._pending.append((asyncio.get_running_loop().time() + REGION_DELAY_S, item))
        self._set_timer()

    def flush(self) -> None:
        while self._pending:
            self._arrive(self._pending.popleft()[1])
        self.drop_all()

    def drop_all(self) -> None:
        self._pending.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self) -> None:
        if self._pending and not self._timer:
            self._timer = asyncio.get_running_loop().call_at(self._pending[0][0], self._deliver_due)

    def _deliver_due(self) -> None:
        self._timer, now = None, asyncio.get_running_loop().time()
        while self._pending and self._pending[0][0] <= now:
            self._arrive(self._pending.popleft()[1])
        self._set_timer()


class Rollup:
    """Lets one append to a message through per window, and merges the rest into the next."""

    def __init__(self, window_s: float, submit: Callable[[Publish], None]) -> None:
        self._window_s = window_s
        self._submit = submit
        self._held: dict[tuple[str, str], list[Publish]] = {}

    @classmethod
    def asked_for(
        cls, query: Mapping[str, str], submit: Callable[[Publish], None]
    ) -> "Rollup | None":
        window_s = _ROLLUP_WINDOWS.get(query.get("appendRollupWindow", "40"))
        if window_s is None:
            raise Rejection(40003, "appendRollupWindow is 0 to 500 milliseconds.")
        return cls(window_s, submit) if window_s else None

    def submit(self, publish: Publish) -> None:
        message = publish.messages[0]
        if message["action"] != Action.APPEND or "encoding" in message:
            for stream in self._held:
                if stream[0] == publish.channel:
                    self._release(stream)
            self._submit(publish)
            return
        stream = (publish.channel, message["serial"])
        if (held := self._held.get(stream)) is None:
            self._submit(publish)
            self._open_window(stream)
            return
        if sum(each.size for each in held) + publish.size > MAX_PUBLISH_BYTES:
            self._release(stream)
        self._held[stream].append(publish)

    def _open_window(self, stream: tuple[str, str]) -> None:
        self._held[stream] = []
        asyncio.get_running_loop().call_later(self._window_s, self._close_window, stream)

    def _close_window(self, stream: tuple[str, str]) -> None:
        if self._held[stream]:
            self._release(stream)
            self._open_window(stream)
        else:
            del self._held[stream]

    def _release(self, stream: tuple[str, str]) -> None:
        held, self._held[stream] = self._held[stream], []
        if not held:
            return

        def answer(outcome: PublishResult) -> None:
            for publish in held:
                publish.answer(outcome)

        merged = {name: value for each in held for name, value in each.messages[0].items()}
        merged["data"] = "".join(each.messages[0].get("data", "") for each in held)
        frames = [number for each in held for number in each.frames]
        self._submit(replace(held[-1], messages=[merged], frames=frames, answer=answer))
