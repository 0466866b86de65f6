"""The floor: a bare `websockets` hub that stores and checks nothing. A path is a channel."""

import asyncio
import sys
from collections import defaultdict

import uvloop
from websockets.asyncio.server import ServerConnection, broadcast, serve

_members: defaultdict[str, set[ServerConnection]] = defaultdict(set)


async def _join(socket: ServerConnection) -> None:
    members = _members[socket.request.path]
    members.add(socket)
    try:
        async for message in socket:
            broadcast(members - {socket}, message)
    finally:
        members.remove(socket)


async def main(port: int) -> None:
    async with serve(_join, "127.0.0.1", port, compression=None, ping_interval=None, backlog=4096):
        print("ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
