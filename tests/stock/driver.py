"""The unmodified `@ably/ai-transport` client, driven from Python.

One Node process serves every client. It sends a client's state whenever that changes, and ahead
of each reply, so the properties here are current after any awaited call.
"""

import asyncio
import functools
import itertools
import json
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

HERE = Path(__file__).parent
TIMEOUT = 30


class StockError(Exception):
    """The stock client threw."""


class Driver:
    """The Node process. A thread reads from it, so it belongs to no event loop."""

    def __init__(self):
        if not (HERE / "node_modules").exists():
            raise StockError("The stock client is not installed: run `npm ci` in tests/stock.")
        self.ids = itertools.count()
        self.states = {}
        self._replies = {}
        self._node = subprocess.Popen(
            ["node", HERE / "driver.mjs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        threading.Thread(target=self._read, daemon=True).start()

    async def call(self, client, method, *args):
        request = {"id": next(self.ids), "client": client, "method": method, "args": args}
        reply = self._replies[request["id"]] = Future()
        reply.set_running_or_notify_cancel()
        print(json.dumps(request), file=self._node.stdin, flush=True)
        return await asyncio.wait_for(asyncio.wrap_future(reply), TIMEOUT)

    def _read(self):
        for line in map(json.loads, self._node.stdout):
            if "state" in line:
                self.states[line["client"]] = line["state"]
            elif "error" in line:
                self._replies.pop(line["id"]).set_exception(StockError(line["error"]))
            else:
                self._replies.pop(line["id"]).set_result(line["result"])
        for reply in self._replies.values():
            reply.set_exception(StockError("Node exited."))


@functools.cache
def driver():
    return Driver()


class _Client:
    def __init__(
        self, gateway_url, session, *, headers=None, page_size=None, relay_url=None, hosted=False
    ):
        self.session = session
        self._id = next(driver().ids)
        self._options = {
            "gateway": gateway_url,
            "session": session,
            "headers": headers or {},
            "pageSize": page_size,
            "relayUrl": relay_url,
            "hosted": hosted,
        }

    async def __aenter__(self):
        try:
            await self._call("connect", self._options)
        except Exception:
            await self._call("close")
            raise
        return self

    async def __aexit__(self, *exception):
        await self._call("close")

    @property
    def runs(self):
        """The visible runs by id, each `{runId, status, error, steps}`."""
        return {run["runId"]: run for run in self._state["runs"]}

    @property
    def errors(self):
        """The messages of the error events so far."""
        return self._state["errors"]

    @property
    def connection(self):
        return self._state["connection"]

    async def until(self, condition, timeout=TIMEOUT):
        """Wait until `condition()` is true, and return its value."""
        deadline = asyncio.get_running_loop().time() + timeout
        while not (value := condition()):
            if asyncio.get_running_loop().time() > deadline:
                raise TimeoutError(f"The stock client shows {json.dumps(self._state, indent=2)}")
            await asyncio.sleep(0.005)
        return value

    async def wait(self, run_id, *statuses):
        """Wait until a run has one of `statuses`, or with none given, has ended or suspended."""
        statuses = statuses or ("suspended", "complete", "cancelled", "error")
        await self.until(lambda: self.runs.get(run_id, {}).get("status") in statuses)
        return self.runs[run_id]

    @property
    def _state(self):
        return driver().states[self._id]

    async def _call(self, method, *args):
        return await driver().call(self._id, method, *args)


class StockClient(_Client):
    """A stock client session with all history loaded. Calls that POST return the run's id."""

    @property
    def messages(self):
        return self._state["messages"]

    async def send(self, text, *, post=True):
        return await self._call("send", text, post)

    async def post(self):
        """POST the last input, again or for the first time."""
        return await self._call("post")

    async def cancel(self, run_id=None):
        """Publish a cancel for a run, or for the last input. The stock client never POSTs one."""
        await self._call("cancel", run_id)

    async def approve(self, tool_call_id):
        return await self._call("decide", tool_call_id, True, None)

    async def deny(self, tool_call_id, reason=None):
        return await self._call("decide", tool_call_id, False, reason)

    async def answer(self, tool_call_id, output):
        """Give a browser tool's result in place, on the same run."""
        return await self._call("answer", tool_call_id, output)

    async def steer(self, text):
        """Add a message to the run that this client last started."""
        await self._call("steer", text)

    async def steer_outcome(self):
        """`{consumed}` for the last steer, once its run has ended or suspended."""
        return await self._call("steerOutcome")

    async def edit(self, message_id, text):
        return await self._call("edit", message_id, text)

    async def regenerate(self, message_id):
        return await self._call("regenerate", message_id)


class StockChat(_Client):
    """The AI SDK's chat class on the stock `useChat` transport. Calls do not wait for the reply.

    `send_when` lists the SDK's conditions for `sendAutomaticallyWhen`.
    """

    def __init__(self, gateway_url, session, *, send_when=("approvals", "tools"), **options):
        super().__init__(gateway_url, session, **options)
        self._options |= {"useChat": True, "sendWhen": send_when}

    @property
    def messages(self):
        """What the chat has built from its own chunk streams."""
        return self._state["chat"]["messages"]

    @property
    def view(self):
        """The messages of the session underneath, which React's sync hook would copy in."""
        return self._state["messages"]

    @property
    def status(self):
        """`submitted`, `streaming`, `ready` or `error`."""
        return self._state["chat"]["status"]

    @property
    def tool_calls(self):
        """What `onToolCall` has been given."""
        return self._state["chat"]["toolCalls"]

    async def settled(self):
        """Wait until the chat has no request open and no run is active."""
        await self.until(
            lambda: (
                self.status in ("ready", "error")
                and all(run["status"] != "active" for run in self.runs.values())
            )
        )

    async def send_message(self, text, *, replacing=None):
        await self._call("sendMessage", text, replacing)

    async def regenerate(self, message_id):
        await self._call("regenerateMessage", message_id)

    async def stop(self):
        await self._call("stop")

    async def add_tool_approval_response(self, approval_id, approved, reason=None):
        await self._call("addToolApprovalResponse", approval_id, approved, reason)

    async def add_tool_output(self, tool, tool_call_id, output):
        await self._call("addToolOutput", tool, tool_call_id, output)
