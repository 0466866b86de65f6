"""Counting a store's bodies by their key, and bringing them under the first one.

A running relay does it on request, since nothing else can open its SQLite file.
"""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator

import httpx
import orjson
from starlette.responses import StreamingResponse

from stepwire.channel.tokens import agent_token
from stepwire.encryption import Keyring, Tally, key_id_of
from stepwire.errors import ChannelUnavailable, ConfigurationError
from stepwire.relay.hub import NOT_RUNNING, Hub
from stepwire.relay.protocol import Rejection
from stepwire.relay.stores.base import Store, StoreUnavailable
from stepwire.settings import ChannelAccess
from stepwire.wire.identity import LEDGER_PREFIX

PATH = "/keys/reencrypt"
CHANNEL = f"{LEDGER_PREFIX}keys"
"""A request needs every right on it, which no caller's token has."""

_TIMEOUT = httpx.Timeout(5, read=300)  # a proxy may hold lines back until it has many


async def scan_store(store: Store, to: Keyring | None = None) -> AsyncGenerator[Tally]:
    """Go through every body, and give the tally so far after each page.

    Args:
        to: Rewrite each body that is not under the first of these keys.
    """
    tally = Tally()
    async for page in store.bodies():
        tally.found.update(key_id_of(body.data) for body in page)
        if to is not None:
            news = ((body, tally.reencrypt(to, body.data, body.channel)) for body in page)
            if changes := [(body, new) for body, new in news if new]:
                tally.rewritten += await store.replace(changes)
        yield tally
    yield tally


def respond(hub: Hub, to: str | None) -> StreamingResponse:
    """`scan_store`, as a line of JSON for each tally and then one for the ending.

    Args:
        to: The id of the key to rewrite with. Without it, bodies are only counted.
    """
    if not hub.accepts_sockets:
        raise Rejection(50300, NOT_RUNNING)
    if to is not None and not (to and to == hub.keyring.first_id):
        raise Rejection(
            40900,
            "The relay does not encrypt with the first key of STEPWIRE_ENCRYPTION_KEYS. "
            "Restart it with this value first.",
        )

    async def lines() -> AsyncIterator[bytes]:
        error = None
        try:
            async for tally in scan_store(hub.store, hub.keyring if to else None):
                yield orjson.dumps(tally) + b"\n"
            if tally.rewritten:
                await hub.scrubber.request()
        except StoreUnavailable as failure:
            error = str(failure)
        yield orjson.dumps({"error": error}) + b"\n"

    return StreamingResponse(
        lines(), headers={"X-Accel-Buffering": "no"}, media_type="application/jsonl"
    )


async def scan_through_relay(
    access: ChannelAccess, to: Keyring | None = None
) -> AsyncGenerator[Tally]:
    """`scan_store`, done by the relay that `access` opens, with its own keys."""
    url, query = f"{access.relay_url}{PATH}", {} if to is None else {"to": to.first_id}
    headers = {"Authorization": f"Bearer {agent_token(access).token}"}
    cause = "it broke off"
    try:
        async with (
            httpx.AsyncClient(timeout=_TIMEOUT) as http,
            http.stream("POST", url, params=query, headers=headers) as response,
        ):
            if response.status_code != httpx.codes.OK:
                reason = response.headers.get("x-ably-errormessage", "Is it this version's relay?")
                raise ConfigurationError(
                    f"{access.relay_url} answered {response.status_code}. {reason}"
                )
            async for line in response.aiter_lines():
                match orjson.loads(line):
                    case {"error": None}:
                        return
                    case {"error": error}:
                        cause = error
                    case fields:
                        yield Tally(Counter(fields.pop("found")), **fields)
    except (httpx.HTTPError, orjson.JSONDecodeError) as error:
        cause = str(error) or type(error).__name__
    raise ChannelUnavailable(f"The relay at {access.relay_url} could not read its store: {cause}")
