"""Who may do what: keys, tokens, capabilities and browser origins."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jwt
import orjson

from stepwire.channel.tokens import split_key
from stepwire.errors import ConfigurationError
from stepwire.relay.protocol import Json, Rejection, check_plain, is_name
from stepwire.settings import KEY_FORM
from stepwire.wire.message import parse_json

ANYONE = "*"
_EVERYTHING = '{"*":["*"]}'
_DEFAULT_TTL_MS = 3_600_000
_MAX_TTL_MS = 24 * 3_600_000
_REQUEST_WINDOW_MS = 120_000
_SIGNED_FIELDS = ("keyName", "ttl", "capability", "clientId", "timestamp", "nonce")
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)

Capability = dict[str, list[str]]


@dataclass(frozen=True, slots=True)
class ClientCredential:
    """What a key or token lets its holder do."""

    capability: Capability
    client_id: str | None
    expires: float | None = None

    def allows(self, channel: str, *operations: str) -> bool:
        """Whether any one of the operations is granted on the channel."""
        for pattern, granted in self.capability.items():
            if _matches(pattern, channel) and (
                "*" in granted or not set(operations).isdisjoint(granted)
            ):
                return True
        return False

    def require(self, channel: str, operation: str) -> None:
        if not self.allows(channel, operation):
            raise Rejection(40160, f"This token lacks {operation!r} on channel {channel!r}.")

    def may_update(self, channel: str) -> bool:
        """Whether the holder can stream on the channel, which sets an agent apart."""
        return self.allows(channel, "message-update-own", "message-update-any")

    def sender(self, claimed: str | None) -> str | None:
        """The client id for a message that claims `claimed`."""
        if self.client_id == ANYONE:
            return claimed
        if claimed not in (None, self.client_id):
            raise Rejection(40012, "A message's clientId must be that of its connection or token.")
        return self.client_id

    def acting_as(self, client_id: str | None) -> "ClientCredential":
        if not client_id or client_id == self.client_id:
            return self
        if self.client_id != ANYONE:
            raise Rejection(40102, "The clientId is not the one that the token was issued for.")
        return replace(self, client_id=_client_id(client_id))


class Authenticator:
    """Checks credentials against the relay's one key, and issues tokens."""

    def __init__(self, key: str) -> None:
        if not KEY_FORM.fullmatch(key):
            raise ConfigurationError("The relay's key must have the form app.key:secret.")
        self._key = key
        self._name, self._secret = split_key(key)
        self._nonces: dict[str, int] = {}

    def from_key(self, key: str) -> ClientCredential:
        if not _same(key, self._key):
            raise Rejection(40101, "This is not the relay's key.")
        return ClientCredential({"*": ["*"]}, ANYONE)

    def from_token(self, token: Any) -> ClientCredential:
        try:
            decoded = jwt.decode_complete(
                token, self._secret, ["HS256"], options={"verify_exp": False, "verify_iat": False}
            )
        except (jwt.PyJWTError, UnicodeError):
            raise Rejection(40101, "The token was not signed with the relay's key.") from None
        claims, now = decoded["payload"], time.time()
        expires = claims.get("exp")
        if decoded["header"].get("kid") != self._name:
            raise Rejection(40101, "The token's kid does not name the relay's key.")
        if not isinstance(expires, int | float) or not expires < now + _MAX_TTL_MS / 1000 + 300:
            raise Rejection(40101, "A token needs an exp claim, at most 24 hours away.")
        if expires <= now:
            raise Rejection(40142, "The token has expired.")
        capability = _capability(claims.get("x-ably-capability", _EVERYTHING))
        return ClientCredential(capability, _client_id(claims.get("x-ably-clientId")), expires)

    def issue(self, request: Any, *, holds_key: bool) -> Json:
        """Answer a token request. One that comes with the key itself need not be signed."""
        if not isinstance(request, dict):
            raise Rejection(40000, "A token request is an object.")
        check_plain(request)
        now = int(time.time() * 1000)
        if not holds_key:
            self._check_signed(request, now)
        ttl = request.get("ttl") or _DEFAULT_TTL_MS
        if not isinstance(ttl, int | float) or not 0 < ttl <= _MAX_TTL_MS:
            raise Rejection(40003, "A token's ttl is in milliseconds, and at most 24 hours.")
        capability = orjson.dumps(_capability(request.get("capability") or _EVERYTHING)).decode()
        expires = now + int(ttl)
        claims = {"iat": now // 1000, "exp": expires / 1000, "x-ably-capability": capability}
        details = {"keyName": self._name, "issued": now, "expires": expires}
        if client_id := _client_id(request.get("clientId")):
            claims["x-ably-clientId"] = details["clientId"] = client_id
        token = jwt.encode(claims, self._secret, "HS256", headers={"kid": self._name})
        return {**details, "token": token, "capability": capability}

    def forget_old_nonces(self) -> None:
        oldest = time.time() * 1000 - _REQUEST_WINDOW_MS
        self._nonces = {nonce: at for nonce, at in self._nonces.items() if at >= oldest}

    def _check_signed(self, request: Json, now: int) -> None:
        text = "".join(f"{request.get(name) or ''}\n" for name in _SIGNED_FIELDS)
        mac = base64.b64encode(hmac.digest(self._secret, text.encode(), hashlib.sha256))
        if request.get("keyName") != self._name or not _same(str(request.get("mac")), mac.decode()):
            raise Rejection(40101, "The token request was not signed with the relay's key.")
        timestamp, nonce = request.get("timestamp"), str(request.get("nonce"))
        if not isinstance(timestamp, int) or abs(now - timestamp) > _REQUEST_WINDOW_MS:
            raise Rejection(40104, "The token request's timestamp is over 2 minutes off.")
        if nonce in self._nonces:
            raise Rejection(40105, "The token request has been used already.")
        self._nonces[nonce] = timestamp


class Origins:
    """The pages that may reach the relay. With no list, any may: credentials are never cookies."""

    def __init__(self, allowed: Sequence[str] | None) -> None:
        self._allowed = None if allowed is None else {o.rstrip("/").lower() for o in allowed}

    def refusal(self, origin: str, host: str) -> str | None:
        if self._allowed is None:
            return None
        if not _LOOPBACK_HOST.fullmatch(host):
            return "This relay answers only to loopback host names."
        if origin and origin.lower() not in self._allowed:
            return "This relay does not serve pages of that origin."
        return None


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _client_id(value: Any) -> str | None:
    if value and not is_name(value):
        raise Rejection(40012, "A clientId is printable text of at most 256 characters.")
    return value or None


def _capability(text: Any) -> Capability:
    capability = parse_json(text) if isinstance(text, str) else None
    if not isinstance(capability, dict) or not all(
        isinstance(granted, list) and all(isinstance(each, str) for each in granted)
        for granted in capability.values()
    ):
        raise Rejection(40003, "A capability is JSON text that maps channels to operation lists.")
    return capability


def _matches(pattern: str, channel: str) -> bool:
    """`*` stands for one colon-separated segment, or for all the rest when it comes last."""
    if pattern in (channel, "*", "[*]*"):
        return True
    wanted = pattern.removeprefix("[*]").split(":")
    segments = channel.split(":", len(wanted) - 1 if wanted[-1] == "*" else -1)
    return len(wanted) == len(segments) and all(
        want in ("*", segment) for want, segment in zip(wanted, segments, strict=True)
    )
