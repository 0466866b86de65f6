"""Acknowledgements, in the order of the frames, though channels finish in any order."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stepwire.relay.limits import MAX_UNANSWERED
from stepwire.relay.metrics import Metrics
from stepwire.relay.protocol import Json, Op, Rejection, Socket
from stepwire.relay.records import Outcome


@dataclass(slots=True)
class _Reply:
    number: int
    arrived: float
    outcome: Outcome | None = None


class Replies:
    def __init__(self, send: Callable[[Json], None], socket: Socket, metrics: Metrics) -> None:
        self._send = send
        self._socket = socket
        self._metrics = metrics
        self._owed: deque[_Reply] = deque()
        self._paused = False
        self._then: Callable[[], None] | None = None

    def expect(self, number: int) -> Callable[[Outcome], None]:
        """Keep a place for the frame's reply, and return the function that fills it."""
        self._owed.append(reply := _Reply(number, time.perf_counter()))
        if len(self._owed) >= MAX_UNANSWERED and not self._paused:
            self._paused = True
            self._socket.pause_reading()
        return partial(self._answer, reply)

    def when_done(self, then: Callable[[], None]) -> None:
        if self._owed:
            self._then = then
        else:
            then()

    def _answer(self, reply: _Reply, outcome: Outcome) -> None:
        reply.outcome = outcome
        while self._owed and (ready := self._owed[0].outcome) is not None:
            reply = self._owed.popleft()
            frame: Json = {"action": Op.ACK, "msgSerial": reply.number, "count": 1}
            if isinstance(ready, Rejection):
                frame.update(action=Op.NACK, error=self._metrics.refused(ready).info)
            else:
                frame["res"] = [{"serials": ready}]
                self._metrics.publish_seconds.observe(time.perf_counter() - reply.arrived)
            self._send(frame)
        if self._paused and len(self._owed) < MAX_UNANSWERED // 2:
            self._paused = False
            self._socket.resume_reading()
        if self._then and not self._owed:
            self._then()
