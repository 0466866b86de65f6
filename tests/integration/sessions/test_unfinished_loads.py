"""A feed that gives up while it loads leaves the link as it was, for other sessions to use."""

import asyncio

import pytest

from stepwire import ConfigurationError, Settings
from stepwire.channel.connection import Connection
from stepwire.channel.tokens import agent_token
from stepwire.relay import attachment
from stepwire.sessions.feeds.feed import Feed
from tests.integration.relay.support import KEY, InProcessRelay


@pytest.mark.parametrize("ending", ["fails", "is cancelled reading", "is cancelled attaching"])
async def test_a_load_that_does_not_finish_gives_its_channel_back(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(attachment, "MAX_CHANNELS", 1)

    async def token():
        return agent_token(Settings(key=KEY, relay_url=relay.url).require_channel())

    async def read_ledger():
        if ending == "fails":
            raise ConfigurationError("A key is missing.")
        loading.cancel()
        await asyncio.Future()

    async with InProcessRelay(f"sqlite:///{tmp_path}/relay.db") as relay:
        connection = Connection(token)
        link = await connection.link()
        loading = asyncio.create_task(Feed(connection, "first", read_ledger).sync())
        if ending == "is cancelled attaching":
            asyncio.get_running_loop().call_soon(loading.cancel)
        with pytest.raises(ConfigurationError if ending == "fails" else asyncio.CancelledError):
            await loading

        assert await Feed(connection, "second").sync() is link
        await connection.close()
