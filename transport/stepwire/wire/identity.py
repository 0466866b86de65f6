"""Who is speaking, and where: client ids, the rights that ride in them, and session names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from hashlib import sha256
from typing import Any, Literal, get_args
from urllib.parse import quote
from uuid import NAMESPACE_URL, uuid5

import orjson

from stepwire.errors import InvalidInput

AGENT_ID = "stepwire-agent"
"""The client id of every worker and gateway. No caller's client id can equal it."""

Right = Literal["read", "send", "approve", "cancel", "delete"]
ALL_RIGHTS: frozenset[Right] = frozenset(get_args(Right))

_RIGHTS_MARK, _ROLE_MARK = "~", "+"
_ALL_BUT_DELETE = ALL_RIGHTS - {"delete"}
"""Whoever has every other right may delete too."""
_RESERVED_PREFIX = "stepwire:"
_SESSION_NAME = re.compile(r"\w[\w.@=-]*(:[\w.@=-]+)*")
MAX_NAME_LENGTH = 200
_MAX_ROLES_LENGTH = 1000  # they are in the headers of each token of a reply
_MAX_RESERVED_LENGTH = 250  # such a name may hold another


@dataclass(frozen=True)
class Caller:
    """A person or program on the client side of a session, and what it may do there.

    Args:
        id: Who they are. It has to be unique across tenants.
        rights: Any of `read`, `send`, `approve`, `cancel` and `delete`. By default, all.
        roles: What they are in your organisation, such as `manager`.
        claims: Any JSON that their runs should know, such as a tenant. Only the ledger gets it.
        any_owner: Whether they may enter a thread that is private to someone else.
    """

    id: str
    rights: Collection[Right] = ALL_RIGHTS
    _: KW_ONLY
    roles: Collection[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    any_owner: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or isinstance(self.rights, str):
            raise TypeError("A Caller takes its id as text, and its rights as a list.")
        object.__setattr__(self, "rights", frozenset(self.rights))
        if not (0 < len(self.id) <= MAX_NAME_LENGTH and self.id.isprintable()):
            raise InvalidInput(f"A caller's id is 1 to {MAX_NAME_LENGTH} printable characters.")
        if unknown := set(self.rights) - ALL_RIGHTS:
            raise InvalidInput(f"Unknown rights {sorted(unknown)}: use {sorted(ALL_RIGHTS)}.")
        if _ALL_BUT_DELETE.issubset(self.rights):
            object.__setattr__(self, "rights", ALL_RIGHTS)
        roles = list(self.roles)
        if isinstance(self.roles, str) or not all(isinstance(role, str) for role in roles):
            raise TypeError("A Caller takes its roles as a list of text.")
        object.__setattr__(self, "roles", frozenset(roles))
        if len(_ROLE_MARK.join(map(_spelled, self.roles))) > _MAX_ROLES_LENGTH:
            raise InvalidInput(
                f"A caller's roles take at most {_MAX_ROLES_LENGTH:,} characters in all. "
                "Give only those that the app uses."
            )
        object.__setattr__(self, "claims", _as_stored(self.claims))

    @property
    def client_id(self) -> str:
        """The id for this caller's token, such as `bo~ar+manager`: the rights' initials, and roles.

        On the channel, roles matter only to a caller who may approve.
        """
        rights = _ALL_BUT_DELETE if self.rights == ALL_RIGHTS else self.rights
        letters = "".join(sorted(right[0] for right in rights))
        roles = sorted(map(_spelled, self.roles)) if "approve" in rights else []
        return self.id + _RIGHTS_MARK + _ROLE_MARK.join([letters, *roles])


def _as_stored(claims: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, as a run will read it: a UUID or a date becomes text."""
    if not isinstance(claims, Mapping):
        raise TypeError("A Caller takes its claims as a dict.")
    try:
        copy: dict[str, Any] = orjson.loads(orjson.dumps(dict(claims)))
    except TypeError as error:
        raise TypeError(f"A Caller's claims must be JSON. {error}") from None
    return copy


def may(client_id: str | None, right: Right) -> bool:
    """Whether a client id grants a right. One that the gateway did not issue lists none: all."""
    _, marked, grant = (client_id or "").rpartition(_RIGHTS_MARK)
    return not marked or right[0] in grant.partition(_ROLE_MARK)[0]


def has_role(client_id: str | None, role: str) -> bool:
    """Whether a client id lists a role. One that the gateway did not issue has none."""
    _, marked, grant = (client_id or "").rpartition(_RIGHTS_MARK)
    return bool(marked) and _spelled(role) in grant.split(_ROLE_MARK)[1:]


def _spelled(role: str) -> str:
    """Percent-encoded, so that it holds neither mark."""
    return quote(role, safe="", errors="replace").replace(_RIGHTS_MARK, "%7E")


def caller_id(client_id: str | None) -> str | None:
    """The caller's own id, without the rights."""
    return client_id and client_id.rsplit(_RIGHTS_MARK, 1)[0]


def derive_id(*facts: str) -> str:
    """An id that every process gets alike from the same facts."""
    return str(uuid5(NAMESPACE_URL, "\n".join(("stepwire", *facts))))


def check_session_name(name: str, *, allow_reserved: bool = False) -> str:
    """Return `name` if it can only ever match one channel, in a capability or in a URL."""
    is_reserved = name.startswith(_RESERVED_PREFIX)
    if len(name) > (_MAX_RESERVED_LENGTH if is_reserved else MAX_NAME_LENGTH):
        raise InvalidInput(f"A session name is at most {MAX_NAME_LENGTH} characters.")
    if not _SESSION_NAME.fullmatch(name):
        raise InvalidInput(
            f"{name!r} is not a session name: start with a letter or digit, and go on with "
            "those or _ . @ = - and single colons."
        )
    if is_reserved and not allow_reserved:
        raise InvalidInput(f"Session names that start with {_RESERVED_PREFIX!r} are reserved.")
    return name


LEDGER_PREFIX = "stepwire:ledger:"
"""Of the channels on which agents keep notes about the ledger. They never expire."""

CHILD_PREFIX = "stepwire:child:"
# The name ends with the session whose readers may read the child.
_CHILD_SESSION = re.compile(CHILD_PREFIX + r"([0-9a-f]{24}):(.+)")


def child_session(parent_session: str, run_id: str, call_id: str) -> str:
    digest = sha256("\n".join((parent_session, run_id, call_id)).encode()).hexdigest()
    return f"{CHILD_PREFIX}{digest[:24]}:{root_session(parent_session)}"


def root_session(session_name: str) -> str:
    """The conversation that a child, at any depth, works for. Any other session is its own."""
    match = _CHILD_SESSION.fullmatch(session_name)
    return match[2] if match else session_name


def child_run_id(session_name: str) -> str:
    """The id of the child's one run, and of its workflow."""
    return f"child-{session_name.split(':')[2]}"
