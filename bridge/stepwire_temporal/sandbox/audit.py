"""Who a guest works for, and the record of what it was allowed and denied."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from stepwire import AgentRun, StepwireError
from stepwire.failures import redact

log = logging.getLogger(__name__)

_LONGEST_ACTION = 160
_DRAIN_SECONDS = 2


class Denied(Exception):
    """The guest asked for something that it may not have. The message holds no secret."""


@dataclass(frozen=True)
class Principal:
    """An invocation, and the caller who asked for it. The host reads both from the log."""

    session: str
    invocation_id: str
    caller: str | None


@dataclass
class Identity:
    """The right of one guest to act for `principal`, for a time."""

    principal: Principal
    expires_at: float
    token: str = field(default_factory=lambda: secrets.token_hex(24), repr=False)

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.expires_at

    def revoke(self) -> None:
        self.expires_at = 0


def require_live(identity: Identity | None) -> Identity:
    if identity is None:
        raise Denied("the guest has no identity yet")
    if identity.expired:
        raise Denied("the identity has expired")
    return identity


def require_token(identity: Identity | None, token: object) -> Identity:
    """The guest's identity, if `token` proves it."""
    if not (token and isinstance(token, str)):
        raise Denied("the identity is missing")
    identity = require_live(identity)
    if not same_secret(token, identity.token):
        raise Denied("the identity is not this guest's")
    return identity


def new_placeholder() -> str:
    """Shaped like a key, since some clients check. It is worth nothing outside its guest."""
    return f"sk-stepwire-{secrets.token_hex(20)}"


def same_secret(given: str, expected: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, expected)


@dataclass(frozen=True)
class Decision:
    """An action that was denied or, with no `denial`, allowed."""

    action: str
    denial: str | None = None

    def __str__(self) -> str:
        return f"denied {self.action}: {self.denial}" if self.denial else f"allowed {self.action}"


Audit = Callable[[Decision], None]


def decide(principal: Principal | None, action: str, denial: str | None) -> Decision:
    """Log a decision. `action` quotes the guest, so it is made short, inert and free of keys."""
    action = re.sub(r"sk-stepwire-\w*", "[placeholder]", action[: 4 * _LONGEST_ACTION])
    action = "".join(filter(str.isprintable, redact(action)))[:_LONGEST_ACTION]
    decision = Decision(action, denial)
    log.log(logging.WARNING if denial else logging.INFO, "%s, for %s", decision, principal)
    return decision


def principal_of(run: AgentRun) -> Principal:
    return Principal(run.session_name, run.invocation_id, run.caller)


@asynccontextmanager
async def auditing(run: AgentRun) -> AsyncIterator[Audit]:
    """A function that records each decision as a note of the run, without waiting for that."""
    waiting: asyncio.Queue[Decision | None] = asyncio.Queue()
    publishing = asyncio.create_task(_publish_all(run, waiting))
    try:
        yield waiting.put_nowait
    finally:
        waiting.put_nowait(None)
        with suppress(TimeoutError):
            await asyncio.wait_for(publishing, _DRAIN_SECONDS)


async def _publish_all(run: AgentRun, waiting: asyncio.Queue[Decision | None]) -> None:
    while True:
        batch = [await waiting.get()]
        while not waiting.empty():
            batch.append(waiting.get_nowait())
        if decisions := [decision for decision in batch if decision]:
            try:
                await run.note(*map(str, decisions), source="sandbox")
            except StepwireError as error:
                for decision in decisions:
                    log.warning("Not among the notes of %s (%s) %s", run.id, error, decision)
        if None in batch:
            return
