"""What is new in an AG-UI request. The rest of its messages only repeat the log, and are unread."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from ag_ui import core as ag

from stepwire.errors import InvalidInput, Refused
from stepwire.fold.run import Run
from stepwire.fold.tree import Question
from stepwire.wire.identity import derive_id
from stepwire.wire.message import parse_json
from stepwire.wire.ui import Part
from stepwire_temporal.app import App
from stepwire_temporal.gateway.auth import Forbidden
from stepwire_temporal.gateway.caller_session import CallAnswer, CallerSession
from stepwire_temporal.gateway.events import InvocationHandle, pending_calls
from stepwire_temporal.gateway.files import FileLinks
from stepwire_temporal.gateway.http import validated
from stepwire_temporal.gateway.protocols.ag_ui.messages import (
    OWN_METADATA,
    awaits_result,
    interrupt_id,
    newest_first,
    outcome_of,
)
from stepwire_temporal.runs.client_tools import CLIENT_TOOLS_PART, read_client_tools

_SAID = ("user", "assistant", "tool")


def parse_input(fields: Any) -> ag.RunAgentInput:
    """The body of a POST. Raises `InvalidInput` if it is not AG-UI's."""
    return validated(ag.RunAgentInput, fields)


@dataclass
class RunRequest:
    """One POST: its answers, its message, or nothing new."""

    given: ag.RunAgentInput
    session: CallerSession
    links: FileLinks
    app: App

    async def act(self) -> InvocationHandle | None:
        """Do what it asks, unless that was done before. Returns the invocation to follow."""
        said = [each for each in self.given.messages if each.role in _SAID]
        asked: list[Any] = [*takewhile(lambda each: each.role == "user", reversed(said))][::-1]
        tree = self.session.feed.conversation.tree
        known = {draft.id for node in tree.siblings for draft in node.drafts}
        is_new = bool(asked) and asked[-1].id not in known
        answered = await self._answer(has_message=is_new)
        if is_new:
            return await self._send(asked[-1], self._content(asked, known), message_id=asked[-1].id)
        if asked and not answered and isinstance(node := tree.find(asked[-1].id)[0], Question):
            return await self._ask_again(asked[-1], self._content(asked, known), node)
        if said and not answered:
            answered = self._run_given(said[-1])
            if failed := self._failed_after(said[-1]):
                return await self.session.retry(failed.id, key=f"{self.given.run_id} {said[-1].id}")
        if answered is None:
            return await self.session.in_progress()
        handle = self.session.invocation_of(answered)
        # Nothing runs while other calls still wait, so there is nothing to follow.
        return None if pending_calls(self.session.feed, answered) else handle

    async def _answer(self, has_message: bool) -> Run | None:
        """Settle the calls that wait for what the request has. Returns the run, if it names one."""
        runs = [self._run_of(entry.interrupt_id) for entry in self.given.resume or ()]
        if replies := self._replies(has_message):
            try:
                return (await self.session.answer(replies)).run
            except Refused as refusal:
                await self.session.feed.refresh()  # a repeat, or another tab, may have come first
                if isinstance(refusal, Forbidden) or self._replies(has_message) == replies:
                    raise
        return runs[-1] if runs else None

    def _replies(self, has_message: bool) -> dict[str, CallAnswer]:
        entries = {entry.interrupt_id: entry for entry in self.given.resume or ()}
        feed, replies = self.session.feed, {}
        for run in map(feed.conversation.runs_by_id.__getitem__, feed.conversation.state.runs):
            results = self._results_for(run)
            for call in pending_calls(feed, run):
                call_id = call["toolCallId"]
                if awaits_result(call, self.app.state):
                    if result := results.get(call_id):
                        replies[call_id] = _result(result)
                # The client has to cancel its interrupts to send a message, which closes them.
                elif (entry := entries.get(interrupt_id(feed.conversation, run, call_id))) and not (
                    has_message and entry.status == "cancelled"
                ):
                    replies[call_id] = _resumption(call, entry)
        return replies

    def _results_for(self, run: Run) -> dict[str, ag.ToolMessage]:
        """The tool messages by call, but for those that follow another run's call of that id."""
        own = {slot.source.serial for draft in run.drafts for slot in draft.slots if slot.source}
        is_foreign: dict[str, bool] = {}
        results = {}
        for message in self.given.messages:
            if isinstance(message, ag.AssistantMessage):
                is_foreign |= {each.id: message.id not in own for each in message.tool_calls or ()}
            elif isinstance(message, ag.ToolMessage) and not is_foreign.get(message.tool_call_id):
                results[message.tool_call_id] = message
        return results

    def _run_of(self, interrupt: str) -> Run:
        if run := self.session.feed.conversation.runs_by_id.get(interrupt.partition("/")[0]):
            return run
        raise Refused(f"This thread has no interrupt {interrupt[:80]!r}.")

    def _run_given(self, last: ag.Message) -> Run | None:
        """The run that a result of the client's own is for, though the run may have it by now."""
        if not isinstance(last, ag.ToolMessage):
            return None
        for run in reversed(self.session.feed.conversation.runs):
            if slot := run.transcript.calls.get(last.tool_call_id):
                shown = outcome_of(slot.part, slot)
                return None if shown and shown.id == last.id else run
        return None

    def _failed_after(self, last: ag.Message) -> Run | None:
        """The conversation's last run, if that failed and the client has seen all that it said."""
        conversation = self.session.feed.conversation
        run = max(conversation.runs, key=lambda each: each.last_turn, default=None)
        if run is None or run.status != "error":
            return None
        shown = newest_first(conversation, self.app.state, self.links)
        return run if next((m.id for m in shown if m.role in _SAID), None) == last.id else None

    def _content(self, asked: Sequence[ag.UserMessage], known: set[str]) -> list[Part]:
        """The parts of the last message, after those of any just ahead of it that the log lacks."""
        unsent = [*takewhile(lambda each: each.id not in known, reversed(asked[:-1]))]
        messages = (*reversed(unsent), asked[-1])
        return [self.links.stored(part) for each in messages for part in _parts(each.content)]

    async def _ask_again(
        self, last: ag.UserMessage, parts: list[Part], question: Question
    ) -> InvocationHandle:
        """A request that ends with a message of the log's: a repeat, an edit or a regeneration."""
        session = self.session
        if repeated := self._repeated(last.id, parts):
            return await self._join(repeated)
        key = f"{self.given.run_id} {last.id}"
        if _contents(parts) != _contents(question.draft.message["parts"]):
            new_id = derive_id(session.name, "edit", key, question.draft.key)
            return await self._send(last, parts, message_id=new_id, edits=last.id)
        if not (handle := await self._join(question)).is_over:
            return handle
        return await session.regenerate(handle.run_id, key=key)

    async def _send(self, last: ag.UserMessage, parts: list[Part], **ids: Any) -> InvocationHandle:
        given = self.given
        if self.app.client_tools and given.tools:
            tools = read_client_tools([_declared(tool) for tool in given.tools])
            parts = [*parts, {"type": CLIENT_TOOLS_PART, "data": [*map(asdict, tools)]}]
        metadata = {k: v for k, v in (last.metadata or {}).items() if k not in OWN_METADATA}
        metadata["runId"] = given.run_id
        if given.context:
            metadata["context"] = [each.model_dump() for each in given.context]
        return await self.session.send(
            parts, metadata=metadata, shown_id=last.id, creates=True, **ids
        )

    async def _join(self, question: Question) -> InvocationHandle:
        if runs := [reply for reply in question.replies if isinstance(reply, Run)]:
            return self.session.invocation_of(runs[-1])
        # The gateway that published it may not have lived to start its run.
        draft = question.draft
        return await self.session.send(draft.message["parts"], message_id=draft.key)

    def _repeated(self, message_id: str, parts: list[Part]) -> Question | None:
        """The version of a message that this same request has sent before."""
        for node in self.session.feed.conversation.tree.siblings:
            if isinstance(node, Question) and (draft := node.draft).id == message_id:
                is_same_run = (draft.metadata or {}).get("runId") == self.given.run_id
                if is_same_run and _texts(draft.message["parts"]) == _texts(parts):
                    return node
        return None


def _declared(tool: ag.Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters or {}}


def _texts(parts: list[Part]) -> list[str]:
    return [part["text"] for part in parts if part["type"] == "text"]


def _contents(parts: list[Part]) -> list[str | None]:
    return [part.get("text", part.get("url")) for part in parts if "data" not in part]


def _parts(content: str | Sequence[ag.ContentPart]) -> list[Part]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": each.text} if isinstance(each, ag.TextPart) else _file(each)
        for each in content
    ]


def _file(given: ag.ImagePart | ag.AudioPart | ag.VideoPart | ag.DocumentPart) -> Part:
    source = given.source
    if isinstance(source, ag.FileSource):
        raise InvalidInput("A file must come as data or as a URL, not as a provider's handle.")
    unknown = "application/octet-stream" if given.type == "document" else f"{given.type}/*"
    part: Part = {"type": "file", "url": source.value, "mediaType": source.mime_type or unknown}
    if isinstance(source, ag.DataSource):
        part["url"] = f"data:{source.mime_type};base64,{source.value}"
    if isinstance(given.metadata, dict) and isinstance(name := given.metadata.get("filename"), str):
        part["filename"] = name
    return part


def _result(message: ag.ToolMessage) -> CallAnswer:
    if message.error:
        return CallAnswer("error", message.error)
    if not isinstance(message.content, str):
        return CallAnswer("result", [part.get("text", part) for part in _parts(message.content)])
    value = parse_json(message.content)
    return CallAnswer("result", value if isinstance(value, dict | list) else message.content)


def _resumption(call: Part, entry: ag.ResumeEntry) -> CallAnswer:
    is_cancelled = entry.status == "cancelled"
    if call["state"] != "approval-requested":
        return (
            CallAnswer("error", "It was cancelled.")
            if is_cancelled
            else CallAnswer("result", entry.payload)
        )
    match False if is_cancelled else entry.payload:
        case bool(approved):
            return CallAnswer("approved" if approved else "denied")
        # Any other field, such as edited arguments, would be approved and then not obeyed.
        case {"approved": bool(approved), **rest} if rest.keys() <= {"reason"}:
            reason = rest.get("reason")
            return CallAnswer("approved" if approved else "denied", str(reason) if reason else None)
    raise InvalidInput('An approval\'s payload is {"approved": true or false}, and a "reason".')
