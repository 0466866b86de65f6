"""The agent's side of a session. It needs no Temporal."""

from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any, Self

from stepwire.errors import ConfigurationError, InvalidInput
from stepwire.options import checked
from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.run import AgentRun, OutsideSignal
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime, runtime_for
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings

explicit_api_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)
"""Why the code that is running may not create or adopt runs by itself, if it may not."""


@checked
class AgentSession:
    """An agent's connection to one session, with no Temporal. Use it in `async with`.

    Leaving the block leaves its runs open.
    """

    def __init__(self, session_name: str, *, settings: Settings | None = None) -> None:
        self.name = session_name
        self._settings = settings
        self._feed: SavedFeed | None = None
        self._runtime: Runtime
        self._runs: list[AgentRun] = []
        self._resources = AsyncExitStack()
        self._about: Collection[str] | None = None

    async def connect(self) -> None:
        """Attach and read the conversation. Inside a worker, the connection is shared."""
        if self._feed:
            return
        async with AsyncExitStack() as resources:
            runtime = await resources.enter_async_context(runtime_for(self._settings))
            if runtime is not ambient_runtime.get():
                await runtime.check()
            holding = runtime.feed(self.name, about=self._about, tokens=False)
            self._feed = await resources.enter_async_context(holding)
            self._runtime, self._resources = runtime, resources.pop_all()

    def create_run(
        self,
        invocation: Invocation,
        *,
        invocation_id: str | None = None,
        signal: OutsideSignal | None = None,
    ) -> AgentRun:
        """The run for an input. Without `invocation_id`, one is derived from the input."""
        if invocation.session_name != self.name:
            raise InvalidInput(
                f"This invocation is for {invocation.session_name}, not {self.name}."
            )
        feed = self.feed
        self._runtime.ledger_check.serves = True
        return self._keep(
            AgentRun(
                feed, "", invocation_id, invocation=invocation, signal=signal, first_call="start"
            )
        )

    def adopt_run(
        self, run_id: str, invocation_id: str, *, signal: OutsideSignal | None = None
    ) -> AgentRun:
        """A run that was started elsewhere, to publish more of it."""
        return self._keep(
            AgentRun(self.feed, run_id, invocation_id, signal=signal, first_call="load")
        )

    async def export(self) -> dict[str, Any]:
        """The session's messages, events and files, as one JSON value."""
        name = self.feed.name
        return await self._runtime.export_session(name)

    def export_json(self) -> AsyncIterator[bytes]:
        """That value's JSON in pieces, for a session too large to hold in memory."""
        name = self.feed.name
        return self._runtime.export_json(name)

    async def delete(self) -> None:
        """Erase the session from the ledger and the relay. Raises `Refused` during a run."""
        name = self.feed.name
        await self._runtime.delete_session(name)

    async def detach(self) -> None:
        """Let go of the session. Its runs stay open, for others to adopt."""
        runs, self._runs, self._feed = self._runs, [], None
        for run in runs:
            run._release()
        await self._resources.aclose()

    async def end(self) -> None:
        """End, as cancelled, those of this object's runs that are still active; then detach."""
        try:
            for run in self._runs:
                if run._watching and run.status == "active":
                    await run.end("cancelled")
        finally:
            await self.detach()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.detach()

    @property
    def feed(self) -> SavedFeed:
        if self._feed is None:
            raise InvalidInput("Await the session's connect() first.")
        return self._feed

    def _keep(self, run: AgentRun) -> AgentRun:
        if refusal := explicit_api_refusal.get():
            raise ConfigurationError(refusal)
        self._runs.append(run)
        return run


def session_about(session_name: str, ids: Collection[str] | None) -> AgentSession:
    """A session whose feed may lack the older turns that name none of `ids`. None is for all."""
    session = AgentSession(session_name)
    session._about = ids
    return session
