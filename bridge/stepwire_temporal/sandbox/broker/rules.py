"""Which of a guest's requests go out, and in what form. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import unquote

import httpx

from stepwire_temporal.sandbox.identity import Denied, same_secret
from stepwire_temporal.sandbox.policy import METHODS, Credential

PORT = 8999  # on the guest's own loopback
Headers = list[tuple[str, str]]

_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_HOP_HEADERS = """
    connection keep-alive te trailer transfer-encoding upgrade content-length proxy-.*
"""
# These could pick another site, route or account, or get a secret past the scrubber.
_STEERING_HEADERS = """
    host forwarded x-forwarded-.* x-host x-original-.* x-rewrite-url x-(http-)?method(-override)?
    cookie expect accept-encoding accept-charset range if-range
"""
_NOT_SENT = re.compile("|".join([*(_HOP_HEADERS + _STEERING_HEADERS).split(), *_KEY_HEADERS]))
_NOT_RETURNED = re.compile("|".join([*_HOP_HEADERS.split(), "content-encoding", "set-cookie"]))
_TARGET = re.compile(r"/(?P<name>\w+)(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?", re.ASCII)
# Servers differ in what they take for a step up, so nothing that one of them might is let by.
_AMBIGUOUS_PATH = re.compile(r"/\.+ *(/|;|\?|#|$)|[\\\x00-\x1f]|%[0-9a-fA-Fu]{2}")


@dataclass(frozen=True)
class Loan:
    """One credential, as lent to one guest."""

    name: str
    credential: Credential
    secret: str = field(repr=False)
    placeholder: str = field(repr=False)

    @property
    def base_url(self) -> str:
        return f"http://127.0.0.1:{PORT}/{self.name}"


@dataclass(frozen=True)
class Target:
    loan: Loan
    path: str
    query: str

    def __str__(self) -> str:
        """For the record. The query is left out, since people put secrets there."""
        return self.loan.credential.destination.partition("://")[2] + self.path

    @property
    def url(self) -> str:
        return self.loan.credential.destination + self.path + self.query


def find_target(loans: Mapping[str, Loan], request_target: str) -> Target:
    match = _TARGET.fullmatch(request_target)
    if not match or match["name"] not in loans:
        raise Denied("the policy has no such destination")
    return Target(loans[match["name"]], match["path"] or "", match["query"] or "")


def check_route(method: str, target: Target) -> None:
    if method not in METHODS:
        raise Denied("the method is not one that the proxy passes on")
    path = unquote(target.path)
    if _AMBIGUOUS_PATH.search(path):
        raise Denied("the path could lead out of the destination")
    routes = target.loan.credential.routes
    if routes is not None and not any(
        method == allowed.upper() and fnmatchcase(path or "/", pattern)
        for allowed, pattern in map(str.split, routes)
    ):
        raise Denied(f"the route is not in credentials.{target.loan.name}.routes")


def outgoing_headers(headers: Headers, loan: Loan, loans: Sequence[Loan]) -> Headers:
    """The guest's headers with the real credential, which goes in one header and nowhere else."""
    own_header = loan.credential.header
    key_headers = (own_header.lower(),) if own_header else _KEY_HEADERS
    offers = [(name, *value.rpartition(" ")) for name, value in headers if name in key_headers]
    for name, scheme, space, key in offers:
        if same_secret(key, loan.placeholder) and re.fullmatch(r"[A-Za-z-]{0,20}", scheme):
            kept = [header for header in headers if _is_sent(header[0], key_headers)]
            return [*kept, (name, scheme + space + loan.secret), ("accept-encoding", "identity")]
    for other in loans:
        if other is not loan and any(other.placeholder in value for _, value in headers):
            raise Denied(f"the placeholder of {other.name} is not for this destination")
    if offers:
        raise Denied(f"the key is not this guest's placeholder for {loan.name}")
    raise Denied(f"the placeholder is missing from {' or '.join(key_headers)}")


def _is_sent(name: str, key_headers: Sequence[str]) -> bool:
    """Some servers read an underscore in a header's name as a hyphen."""
    name = name.replace("_", "-")
    is_key = any(name == header.replace("_", "-") for header in key_headers)
    return not (is_key or _NOT_SENT.fullmatch(name))


def returned_headers(response: httpx.Response, target: Target) -> Headers:
    """A redirect is never followed. One within the destination is led back to the proxy."""
    headers = []
    for raw_name, raw_value in response.headers.raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if name == "location" and (inside := _within_destination(value, target)):
            value = inside
        elif name == "location" and response.is_redirect:
            raise Denied("the destination redirected elsewhere")
        if not _NOT_RETURNED.fullmatch(name):
            headers.append((name, value))
    return headers


def _within_destination(location: str, target: Target) -> str | None:
    try:
        url = str(httpx.URL(target.url).join(location))
    except (httpx.InvalidURL, ValueError):
        return None
    rest = url.removeprefix(target.loan.credential.destination)
    return target.loan.base_url + rest if rest != url and rest[:1] in "/?" else None
