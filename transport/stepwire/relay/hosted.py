"""What hosted Ably does differently, as its documentation describes it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from stepwire.relay.limits import Buckets
from stepwire.relay.protocol import Json, Rejection
from stepwire.relay.records import Outcome, Publish
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

RATE = 50
MAX_CHANNELS = 200
IDEMPOTENCY_S = 120
_ROLLUP_WINDOWS = {str(ms): ms / 1000 for ms in range(501)}
_EXTRAS = {"ai", "ephemeral", "headers", "push", "ref", "privileged"}


def has_serials(channel: str) -> bool:
    """The mutableMessages rule is on for every namespace but one, so that its lack can be tried."""
    return channel.partition(":")[0] != "plain"


def without_serials(message: Json) -> Json:
    return {name: value for name, value in message.items() if name not in ("serial", "version")}


class HostedLimits:
    def __init__(self) -> None:
        self._connections = Buckets(RATE, RATE)
        self._channels = Buckets(RATE, RATE)

    def admit(self, publish: Publish) -> None:
        count = len(publish.messages)
        if any(message.get("extras", {}).keys() - _EXTRAS for message in publish.messages):
            raise Rejection(40032, f"extras may hold only {', '.join(sorted(_EXTRAS))}.")
        if not has_serials(publish.channel):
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
        self._connections.forget_full()
        self._channels.forget_full()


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

        def answer(outcome: Outcome) -> None:
            for publish in held:
                publish.answer(outcome)

        merged = {name: value for each in held for name, value in each.messages[0].items()}
        merged["data"] = "".join(each.messages[0].get("data", "") for each in held)
        frames = [number for each in held for number in each.frames]
        self._submit(replace(held[-1], messages=[merged], frames=frames, answer=answer))
