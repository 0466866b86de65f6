"""The answers that a connection owes for its publishes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stepwire.relay import limits
from stepwire.relay.attachment import Subscriber
from stepwire.relay.hub import Metrics
from stepwire.relay.protocol import Json, Op, Rejection
from stepwire.relay.records import PublishResult

Answer = Callable[[PublishResult], None]


@dataclass(slots=True)
class _Reply:
    number: int
    arrived: float
    outcome: PublishResult | None = None


class Replies:
    """Acknowledgements, in the order of their frames, though channels finish in any order.

    The receipts for our own kind of append keep no such order, so that no stream waits while
    another channel is synced.
    """

    def __init__(self, subscriber: Subscriber, metrics: Metrics) -> None:
        self._subscriber = subscriber
        self._metrics = metrics
        self._owed: deque[_Reply] = deque()
        self._appends: dict[int, float] = {}
        """When each append that has had no receipt arrived, by its number."""
        self._receipts: list[Json] = []
        self.is_paused = False
        self._then: Callable[[], None] | None = None

    def expect(self, number: int) -> Answer:
        """Keep a place for the frame's reply, and return the function that fills it."""
        self._owed.append(reply := _Reply(number, time.perf_counter()))
        self._pause_if_full()
        return partial(self._answer, reply)

    def expect_appends(self, numbers: list[int]) -> None:
        arrivals = dict.fromkeys(numbers, time.perf_counter())
        if len(arrivals) < len(numbers) or not self._appends.keys().isdisjoint(numbers):
            raise Rejection(40000, "An append has the number of one that awaits its receipt.")
        self._appends.update(arrivals)
        self._pause_if_full()

    def answer_appends(self, numbers: list[int], outcome: PublishResult = ()) -> None:
        """The receipts of one turn of the event loop share a frame."""
        arrived = min(map(self._appends.pop, numbers))
        if not self._receipts and self._appends:
            asyncio.get_running_loop().call_soon(self._send_receipts)
        if isinstance(outcome, Rejection):
            error = self._metrics.refused(outcome).info
            self._receipts += [{"n": number, "error": error} for number in numbers]
        else:
            self._metrics.publish_seconds.observe(time.perf_counter() - arrived)
            self._receipts += [{"n": number} for number in numbers]
        if not self._appends:
            self._send_receipts()
        self._carry_on()

    def when_done(self, then: Callable[[], None]) -> None:
        self._then = then
        self._carry_on()

    def _answer(self, reply: _Reply, outcome: PublishResult) -> None:
        reply.outcome = outcome
        while self._owed and (ready := self._owed[0].outcome) is not None:
            reply = self._owed.popleft()
            frame: Json = {"action": Op.ACK, "msgSerial": reply.number, "count": 1}
            if isinstance(ready, Rejection):
                frame.update(action=Op.NACK, error=self._metrics.refused(ready).info)
            else:
                frame["res"] = [{"serials": ready}]
                self._metrics.publish_seconds.observe(time.perf_counter() - reply.arrived)
            self._subscriber.send(frame)
        self._carry_on()

    def _send_receipts(self) -> None:
        receipts, self._receipts = self._receipts, []
        if receipts:
            self._subscriber.send({"action": Op.APPENDED, "receipts": receipts})

    def _pause_if_full(self) -> None:
        if len(self._owed) + len(self._appends) >= limits.MAX_UNANSWERED and not self.is_paused:
            self.is_paused = True
            self._subscriber.socket.pause_reading()

    def _carry_on(self) -> None:
        unanswered = len(self._owed) + len(self._appends)
        if self.is_paused and unanswered < limits.MAX_UNANSWERED // 2:
            self.is_paused = False
            self._subscriber.socket.resume_reading()
        if self._then and not unanswered:
            self._then()
