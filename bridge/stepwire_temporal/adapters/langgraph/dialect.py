"""A graph's input, state and interrupts on the thread routes."""

from collections.abc import Sequence
from typing import Any

from stepwire.fold.run import Run
from stepwire.sessions.feeds.files import resolve_value
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.message import json_text
from stepwire.wire.references import MAX_INLINE_BYTES, file_for
from stepwire.wire.ui import Part
from stepwire_temporal.adapters.langgraph import thread
from stepwire_temporal.adapters.langgraph.store import read_heads, read_result, read_state
from stepwire_temporal.gateway.threads.bodies import Json, NewRun, unprocessable
from stepwire_temporal.gateway.threads.dialect import StateView, as_values, listed, user_parts

_SHOWN_LENGTH = 2500
"""Of an input that also goes whole in a part of its own. Both must fit one publish."""


class GraphStateView(StateView):
    async def parts(self, feed: SavedFeed, body: NewRun) -> list[Part]:
        given = body.whole_input
        settings = {
            "config": body.config.model_dump(exclude_defaults=True),
            "context": body.context,
        }
        request = {name: value for name, value in settings.items() if value}
        messages = listed(given) if isinstance(given, dict) else []
        texts = [part.get("text", "") for message in messages for part in user_parts(message)]
        text = "\n\n".join(filter(None, texts)) or json_text(given)
        is_plain = given == {"messages": [{"role": "user", "content": text}]}
        if is_plain and not request and len(text.encode()) <= MAX_INLINE_BYTES:
            return [{"type": "text", "text": text}]
        request["input"] = given
        if file := file_for(request, json_text(request)):
            await feed.ledger.files.put(feed.name, file)
        shown = text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "…"
        return [
            {"type": "text", "text": shown},
            {"type": thread.REQUEST_PART, "data": file.reference if file else request},
        ]

    async def check_resume(self, feed: SavedFeed, run: Run, body: NewRun) -> None:
        asked = await thread.request_of(feed, run)
        had, given = map(thread.safe_config, (asked.get("config"), body.config.model_dump()))
        is_same = given["configurable"].items() <= had["configurable"].items()
        is_same &= given.get("recursion_limit") in (None, had.get("recursion_limit"))
        if not is_same or (body.context and body.context != asked.get("context")):
            raise unprocessable("A resume cannot change the run's config or context.")

    async def state(self, feed: SavedFeed, runs: Sequence[Run]) -> tuple[Any, list[str]]:
        records, last = feed.ledger.records, runs[-1]
        base = thread.base_head(feed.conversation, runs, await read_heads(records, feed.name))
        state = await read_state(records, feed.name, base)
        if state is None:  # not saved yet, or pruned since
            result = await read_result(records, feed.name, thread.key_of(last))
            values = {"messages": []} if result is None else result["values"]
        else:
            values = state["values"]
        if isinstance(values, dict) and isinstance(values.get("messages"), list):
            unsaved = await thread.unsaved_messages(feed, runs, state and base, state)
            if state and last.status == "complete":  # the graph left its calls for the client
                unsaved = [message for message in unsaved if "tool_call_id" not in message]
            values = values | {"messages": values["messages"] + as_values(feed, unsaved)}
        return values, state["next"] if state and not last.end else []

    async def output(self, feed: SavedFeed, values: Any) -> Any:
        heads = await read_heads(feed.ledger.records, feed.name)
        hidden = {key for head in heads.values() for key in head.hidden}
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key not in hidden}

    async def interrupt(self, feed: SavedFeed, call: Part) -> Json:
        card: Json = await resolve_value(feed, call["input"])
        return {"id": call["toolCallId"].split("-")[1], **card}

    def is_tool_call(self, call: Part) -> bool:
        return not call["toolCallId"].startswith(thread.CARD_PREFIX)
