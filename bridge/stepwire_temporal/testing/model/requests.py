"""What the scripted model was asked, and what became of each request."""

import time
from collections.abc import Iterator
from typing import Any

from stepwire_temporal.testing.model.moves import PATIENCE, Latch


class ModelRequest:
    """One request. Times are those of `time.monotonic`."""

    def __init__(self, body: dict[str, Any], headers: dict[str, str], connection: int) -> None:
        self.body = body
        self.headers = headers
        self.connection = connection
        """Requests that came over the same socket have the same number."""
        self.received_at = time.monotonic()
        self.disconnected_at: float | None = None
        """When the client hung up, if it did so before the reply was over."""
        self._disconnected = Latch()

    def __repr__(self) -> str:
        return f"<request {self.prompt[:60]!r}, {len(self.messages)} messages>"

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation, as it was sent."""
        return list(self.body["messages"])

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        return next((text for kind, _, text in reversed(self._history()) if kind == "user"), "")

    @property
    def tool_results(self) -> list[str]:
        """The tool results that came after the last user message, in order."""
        results: list[str] = []
        for kind, _, text in self._history():
            if kind == "user":
                results.clear()
            elif kind == "result":
                results.append(text)
        return results

    @property
    def disconnected(self) -> bool:
        """Whether the client hung up before the reply was over."""
        return self.disconnected_at is not None

    async def wait_for_disconnect(self, timeout: float = PATIENCE) -> None:
        """Wait until the client hangs up on this request."""
        await self._disconnected.wait(timeout, f"the client to hang up on {self!r}")

    def note_disconnect(self) -> None:
        """The server's side of `wait_for_disconnect`."""
        self.disconnected_at = time.monotonic()
        self._disconnected.set()

    def history_fault(self) -> str | None:
        """Why a provider would refuse this conversation, if it would."""
        seen: set[str] = set()
        waiting: set[str] = set()
        for kind, call_id, _ in [*self._history(), ("end", "", "")]:
            if kind == "call":
                if call_id in seen:
                    return f"Two tool calls have the id {call_id!r}."
                seen.add(call_id)
                waiting.add(call_id)
            elif kind == "result":
                if call_id not in waiting:
                    problem = "is answered twice" if call_id in seen else "was never made"
                    return f"The tool call {call_id!r} {problem}."
                waiting.remove(call_id)
            elif waiting:
                return f"The tool call {min(waiting)!r} is not answered."
        return None

    def _history(self) -> list[tuple[str, str, str]]:
        return [entry for message in self.messages for entry in _entries(message)]


def _entries(message: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """A message in either provider's format, as (kind, tool call id, text)."""
    content = message.get("content")
    if message["role"] == "tool":
        yield "result", message["tool_call_id"], _text(content)
        return
    blocks = content if isinstance(content, list) else []
    results = [block for block in blocks if block["type"] == "tool_result"]
    for block in results:
        yield "result", block["tool_use_id"], _text(block.get("content"))
    if not results or len(blocks) > len(results):
        yield message["role"], "", _text(content)
    uses = [block for block in blocks if block["type"] == "tool_use"]
    for call in message.get("tool_calls") or uses:
        yield "call", call["id"], ""


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""
