"""One link at a time, shared by any number of sessions and replaced when it is lost."""

import asyncio
from collections.abc import Awaitable, Callable

from stepwire.channel.link import Link
from stepwire.channel.relay import link_to_relay
from stepwire.channel.tokens import Token, TokenSource, agent_token
from stepwire.settings import ChannelAccess


async def open_link(get_token: TokenSource) -> Link:
    """A link to where the token leads: a relay on this event loop, another one, or hosted Ably."""
    token = await get_token()
    if token.relay_url:
        link = link_to_relay(token, get_token)
        await link.open()
        if not link.is_imitation:
            return link
        await link.close()
    from stepwire.channel.ably import AblyLink  # slow to import, and a relay needs none of it

    hosted = AblyLink(token, get_token)
    await hosted.open()
    return hosted


class Connection:
    """Holds a link, which it opens on demand with a token from `get_token`."""

    def __init__(
        self,
        get_token: TokenSource,
        open_link: Callable[[TokenSource], Awaitable[Link]] = open_link,
    ) -> None:
        self._get_token, self._open_link = get_token, open_link
        self._link: Link | None = None
        self._connecting = asyncio.Lock()

    async def link(self) -> Link:
        """The live link. Makes one attempt to open a new one if there is none."""
        async with self._connecting:
            if self._link is None or self._link.lost.is_set():
                self._link = await self._open_link(self._get_token)
            return self._link

    async def close(self) -> None:
        if self._link:
            await self._link.close()


def agent_connection(access: ChannelAccess) -> Connection:
    """A connection that speaks as the agent, in every session."""

    async def token() -> Token:
        return agent_token(access)

    return Connection(token)
