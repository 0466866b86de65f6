"""A `Link` to hosted Ably, on the `ably` package.

It uses the package's public API, but for two gaps, which the tests show:

- An attached channel object hides its position, drops a whole frame over one message that it cannot
  take, and attaches again at each REST request. So attachments are made and read as raw frames.
- A client always reconnects, and as it closes it logs the text of what it had yet to resend. So its
  queue is emptied, and its next socket is taken from it.
"""

import asyncio
import logging
import time
from base64 import b64encode
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, urlsplit

from ably import AblyException, AblyRealtime
from ably.types.message import Message as AblyMessage
from ably.types.tokendetails import TokenDetails

from stepwire.channel.link import AttachResult, BaseLink, Json, batch, server_error
from stepwire.channel.tokens import Token, hosted_channel
from stepwire.errors import ConfigurationError, Refused
from stepwire.wire.message import Action, Message

# Ably allows 50 a second. Deliveries count against a like limit, and include what clients publish.
_MESSAGES_PER_SECOND, _BURST = 36, 6
_PING_SECONDS = 5.0
_MUTABLE_MESSAGES_OFF, _ANOTHER_REGION = 93002, 40024
_NEEDS_MUTABLE_MESSAGES = (
    "This channel's messages cannot be appended to (Ably error 93002). Switch on the "
    "mutableMessages rule for the namespace stepwire and, if a session's name has a colon, for "
    "the part before it."
)

# The one change that we make to another library's logging: below WARNING these two write out tokens
# and messages, and the package has no setting against it.
for _name in ("ably.transport.websockettransport", "ably.rest.auth"):
    logging.getLogger(_name).addFilter(lambda record: record.levelno >= logging.WARNING)


class AblyLink(BaseLink):
    """A link to hosted Ably, or to a relay that imitates it."""

    _paced_until = 0.0

    async def attach(self, channel: str, deliver: Callable[[Message], None]) -> AttachResult:
        reply, ended = await self._attach(hosted_channel(channel), deliver)
        return AttachResult(reply.get("channelSerial"), ended, enforces_rules=False)

    async def detach(self, channel: str) -> None:
        await super().detach(hosted_channel(channel))

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        await self._pace(len(messages))
        target = self._client.channels.get(hosted_channel(channel))
        self._client.channels.release(target.name)  # or the client would keep one for each session
        fields = ("id", "name", "data", "encoding", "extras", "serial")
        raw = [
            AblyMessage(client_id=each.get("clientId"), **{key: each.get(key) for key in fields})
            for each in batch(messages, batch_id)
        ]
        if action := messages[0].action:
            changes = {Action.APPEND: target.append_message, Action.DELETE: target.delete_message}
            changed = await self._call(changes.get(action, target.update_message), raw[0])
            return [changed.version_serial]
        serials: list[str] = (await self._call(target.publish, raw)).serials
        return _require(serials) if batch_id else serials

    async def publish_as(
        self, token: Token, channel: str, messages: Sequence[Message], batch_id: str
    ) -> list[str]:
        headers = {"Authorization": f"Bearer {b64encode(token.token.encode()).decode()}"}
        request = ("POST", _path(channel), "5", None, batch(messages, batch_id), headers)
        if not (reply := await self._call(self._client.request, *request)).success:
            raise server_error(int(reply.error_code or 0), reply.status_code, reply.error_message)
        return _require(reply.items[0].get("serials"))

    async def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        query = {"limit": page_size} | ({"fromSerial": until} if until else {})
        page = await self._call(self._client.request, "GET", _path(channel), "5", query)
        given: set[str] = set()
        while page is not None:
            if not page.success:
                code = int(page.error_code or 0)
                if code != _ANOTHER_REGION or not until:
                    raise server_error(code, page.status_code, page.error_message)
                # Only the attachment's own region knows `until`.
                async with aclosing(self.history(channel, page_size=page_size)) as unbounded:
                    async for message in unbounded:
                        if message.serial not in given:
                            yield message
                return
            for message in map(Message.from_ably, page.items):
                given.add(message.serial)
                yield message
            page = await self._call(page.next)

    async def erase(self, channel: str) -> None:
        raise Refused("Hosted Ably cannot erase a channel.")

    async def _run(self) -> None:
        async def renewed(_: Any) -> Any:
            return _token_details(await self._renew())

        self._client = await asyncio.to_thread(  # it loads the certificate store
            AblyRealtime,
            loop=asyncio.get_running_loop(),
            auto_connect=False,
            token_details=_token_details(self._token),
            auth_callback=renewed,
            fallback_hosts=[],  # trying those would block the event loop
            **_imitation_options(self._token.relay_url),
        )
        manager = self._manager = self._client.connection.connection_manager
        manager.on_channel_message = lambda frame: self._route(frame.get("channel"), frame)
        self._client.connection.on(self._note_state)
        self._client.connect()
        try:
            await asyncio.create_task(self._keep_pinging())
        finally:
            socket, manager.transport = manager.transport, None
            manager.queued_messages.clear()
            await self._client.close()
            if socket:
                await socket.dispose()

    async def _keep_pinging(self) -> None:
        """After some DISCONNECTED frames, the client stays "connected" on a closed socket."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await self._call(self._client.connection.ping)

    def _note_state(self, change: Any) -> None:
        if change.current == "connected":
            self._connected.set()
        elif isinstance(change.reason, AblyException):
            self._lose(change.reason.code or 0, change.reason.message)
        elif change.current != "connecting":
            self._lose()

    async def _send(self, frame: Json) -> None:
        await self._call(self._manager.send_protocol_message, frame)

    async def _pace(self, count: int) -> None:
        """Let publishes through in turn. While one waits, its stream's next tokens merge."""
        now = time.monotonic()
        self._paced_until = max(self._paced_until, now) + count / _MESSAGES_PER_SECOND
        if (wait := self._paced_until - now - _BURST / _MESSAGES_PER_SECOND) > 0:
            await asyncio.sleep(wait)

    async def _call(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        try:
            async with self._deadline():
                return await method(*arguments)
        except AblyException as error:
            if error.code == _MUTABLE_MESSAGES_OFF:
                raise ConfigurationError(_NEEDS_MUTABLE_MESSAGES) from None
            is_up = self._client.connection.state == "connected"
            status = error.status_code if is_up else None
            raise server_error(error.code, status, error.message) from None


def _path(session: str) -> str:
    return f"/channels/{quote(hosted_channel(session), safe='')}/messages"


def _require(serials: list[str] | None) -> list[str]:
    if not (serials and all(serials)):
        raise ConfigurationError(_NEEDS_MUTABLE_MESSAGES)
    return serials


def _token_details(token: Token) -> Any:
    # Without the client id beside it, the package rejects its own token.
    return TokenDetails(token=token.token, client_id=token.client_id, expires=token.expires)


def _imitation_options(relay_url: str | None) -> dict[str, Any]:
    if relay_url is None:
        return {}
    url = urlsplit(relay_url)
    return {
        # The socket's URL ignores the port option and REST adds its own, which the slash cuts
        # off. The dot keeps a bare host name from being taken for one of Ably's.
        "endpoint": f"{url.netloc}/.",
        "tls": url.scheme == "https",
        "connectivity_check_url": f"{relay_url}/time",
    }
