"""A graph's view, in the form that the thread routes take."""

from collections.abc import Sequence
from typing import Any

from stepwire import AgentRun, InvalidInput, Part, Run
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.message import json_text
from stepwire.wire.references import file_for
from stepwire_temporal import RunInput
from stepwire_temporal.adapters.langgraph import view
from stepwire_temporal.gateway.threads.bodies import Json, NewRun, unprocessable
from stepwire_temporal.gateway.threads.dialect import StateView

_VIEW = view.GraphStateView()


class GraphStateView(StateView):
    async def parts(self, feed: SavedFeed, body: NewRun) -> list[Part]:
        parts = _VIEW.parts(_given(body))
        if (data := parts[-1].get("data")) and (file := file_for(data, json_text(data))):
            await feed.ledger.files.put(feed.name, file)
            parts[-1]["data"] = file.reference
        return parts

    async def check_resume(self, feed: SavedFeed, run: Run, body: NewRun) -> None:
        try:
            await _VIEW.check_resume(AgentRun(feed, run.id, None), _given(body))
        except InvalidInput as error:
            raise unprocessable(str(error)) from None

    async def state(self, feed: SavedFeed, runs: Sequence[Run]) -> tuple[Any, list[str]]:
        return await _VIEW.state(AgentRun(feed, runs[-1].id, None))

    async def output(self, feed: SavedFeed, values: Any) -> Any:
        return await _VIEW.output(AgentRun(feed, "", None), values)

    async def interrupt(self, feed: SavedFeed, call: Part) -> Json:
        return await _VIEW.interrupt(AgentRun(feed, "", None), call)

    def is_tool_call(self, call: Part) -> bool:
        return _VIEW.is_tool_call(call)


def _given(body: NewRun) -> RunInput:
    return RunInput(body.whole_input, body.config.model_dump(exclude_defaults=True), body.context)
