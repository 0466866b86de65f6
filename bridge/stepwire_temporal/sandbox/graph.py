"""A LangGraph graph in a guest. The host never imports it."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepwire.errors import ConfigurationError
from stepwire.options import checked
from stepwire_temporal.adapters.langgraph.app import graph_app
from stepwire_temporal.adapters.langgraph.driver.protocol import Event, Request
from stepwire_temporal.app import App
from stepwire_temporal.locating import locate, split_spec
from stepwire_temporal.runs.activity import current_run
from stepwire_temporal.runs.naming import name_in_spec
from stepwire_temporal.sandbox.audit import principal_of, timeline
from stepwire_temporal.sandbox.callbacks import checked_event
from stepwire_temporal.sandbox.guest import Guest, GuestFailed
from stepwire_temporal.sandbox.host import Host
from stepwire_temporal.sandbox.identity import Denied
from stepwire_temporal.sandbox.policy import Policy, load_policy


@checked
def sandboxed_graph(graph: str, policy: str | os.PathLike[str], **options: Any) -> App:
    """The app for a compiled graph that only guests will import.

    Args:
        graph: `module:attribute` or `file.py:attribute`.
        policy: The policy's file.
        options: Those of `stepwire_temporal.langgraph.durable`.
    """
    guests = _Guests(graph, load_policy(policy))
    if options.get("name") is None:
        options["name"] = name_in_spec(graph)
    return replace(graph_app(guests.drive, True, **options), prepare=guests.prepare)


class _Guests:
    """Importing LangGraph takes seconds, so some guests do it ahead. Each serves one attempt."""

    def __init__(self, spec: str, policy: Policy) -> None:
        location, attribute = split_spec(spec, example="agent:graph")
        roots, module, _ = locate(location)
        self._project = Path.cwd() if roots[0].is_relative_to(Path.cwd()) else roots[0]
        self._graph = {"module": module, "attribute": attribute, "roots": [*map(str, roots)]}
        self._policy = policy
        self._warm: deque[asyncio.Task[Guest]] = deque()
        self._places = asyncio.Semaphore(policy.limits.guests)

    async def prepare(self) -> None:
        """A worker whose guests cannot start takes no task."""
        if find_spec("langgraph") is None:
            raise ConfigurationError("A graph needs the extra: pip install 'stepwire[langgraph]'")
        self._host = await asyncio.to_thread(Host, self._policy, self._project, sources=True)
        self._warm.append(self._launch())
        try:
            await self._warm[0]
        except GuestFailed as error:
            raise ConfigurationError(str(error)) from None
        self._top_up()

    async def drive(self, request: Request) -> AsyncGenerator[Event, None]:
        try:
            async with self._places, current_run() as run, timeline(run) as audit:
                guest = await self._take()
                try:
                    with guest.working(principal_of(run), audit, "reading this thread"):
                        async with aclosing(self._converse(guest, request)) as events:
                            async for event in events:
                                yield event
                finally:
                    guest.close()
                    self._top_up()
        except GuestFailed as error:
            raise error.for_activity(final=error.final) from None

    async def _converse(self, guest: Guest, request: Request) -> AsyncGenerator[Event, None]:
        counts: Counter[str] = Counter()
        guest.send(request)
        try:
            while True:
                try:
                    event = checked_event(await guest.receive())
                except Denied as denial:
                    raise guest.refusal(str(denial)) from None
                counts[event["type"]] += 1
                yield event
                if event["type"] == "save":
                    guest.send(None)
                elif counts["output"] == 1:
                    self._top_up()  # no sooner, or it would compete with the first token
        finally:
            outputs = counts["output"] + counts["custom"]
            guest.record(f"callbacks: {counts['save']} to save, {outputs} to show")

    async def _take(self) -> Guest:
        while self._warm:
            starting = self._warm.popleft()
            was_ready = starting.done()
            try:
                if (guest := await starting).alive:
                    return guest
                guest.close()
            except asyncio.CancelledError:
                if not starting.cancelled():  # it had just started, and has done nothing
                    self._warm.appendleft(starting)
                raise
            except GuestFailed:
                if not was_ready:
                    raise
        return await self._launch()

    def _top_up(self) -> None:
        while len(self._warm) < self._policy.limits.warm_guests:
            self._warm.append(self._launch())

    def _launch(self) -> asyncio.Task[Guest]:
        starting = asyncio.create_task(self._host.launch("graph", graph=self._graph))
        starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return starting
