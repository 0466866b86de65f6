"""The built TypeScript client, driven from Python."""

import asyncio
import itertools
import json
from functools import partial
from pathlib import Path

from tests.support import ROOT, texts

PACKAGE = ROOT / "client_js"
TIMEOUT = 30


class ClientError(Exception):
    """What the client threw, as `kind: message`."""


class Node:
    """One Node process, for any number of clients."""

    async def __aenter__(self):
        assert (PACKAGE / "dist").exists(), "The client is not built: run `make client`."
        source = Path(__file__).with_name("driver.mjs").read_text()
        self._process = await asyncio.create_subprocess_exec(
            *("node", "--input-type=module", "--eval", source),
            cwd=PACKAGE,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=1 << 24,
        )
        self.ids = itertools.count()
        self._replies = {}
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *exception):
        # Node exits by itself only if closed sessions have left no socket or timer behind.
        self._process.stdin.close()
        try:
            assert await asyncio.wait_for(self._process.wait(), TIMEOUT) == 0
        except TimeoutError:
            self._process.kill()
            raise
        await self._reader

    async def call(self, client, method, *args):
        request = {"id": next(self.ids), "client": client, "method": method, "args": args}
        self._replies[request["id"]] = waiting = asyncio.Queue()
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        reply = await asyncio.wait_for(waiting.get(), TIMEOUT)
        if error := reply.get("error"):
            raise ClientError(f"{error.get('kind')}: {error['message']}")
        return reply.get("result")

    async def _read(self):
        async for line in self._process.stdout:
            reply = json.loads(line)
            self._replies.pop(reply["id"]).put_nowait(reply)


class Client:
    """A session. Any method that is not defined here is the session's or the driver's."""

    def __init__(self, node, name):
        self.name = name
        self._call = partial(node.call, next(node.ids))

    def __getattr__(self, method):
        return partial(self._call, method)

    async def until(self, condition):
        """Wait for a state, as subscribers hear it, of which `condition` is true."""
        deadline = asyncio.get_running_loop().time() + TIMEOUT
        while not condition(state := await self.state()):
            assert asyncio.get_running_loop().time() < deadline, json.dumps(state, indent=2)
            await asyncio.sleep(0.01)
        return state

    async def shows(self, *expected):
        return await self.until(lambda state: texts(state) == list(expected))

    async def rests(self, *statuses):
        """Wait until the visible runs have these statuses, and nothing is about to start."""
        return await self.until(
            lambda state: (
                not state["busy"] and statuses == tuple(r["status"] for r in state["runs"])
            )
        )
