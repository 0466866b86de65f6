"""One link at a time, shared by any number of sessions and replaced when it is lost."""

import asyncio
from collections.abc import Awaitable, Callable

from stepwire.channel.ably import AblyLink
from stepwire.channel.link import Link
from stepwire.channel.tokens import Token


class Connection:
    """Connects on demand, with a token from `get_token`."""

    def __init__(self, get_token: Callable[[], Awaitable[Token]]) -> None:
        self._get_token = get_token
        self._link: Link | None = None
        self._connecting = asyncio.Lock()

    async def link(self) -> Link:
        """The live link. Makes one attempt to open a new one if there is none."""
        async with self._connecting:
            if self._link is None or self._link.lost.is_set():
                link = AblyLink(await self._get_token(), self._get_token)
                await link.open()
                self._link = link
            return self._link

    async def close(self) -> None:
        if self._link:
            await self._link.close()
