"""Who a guest works for."""

import secrets
import time
from dataclasses import dataclass, field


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
