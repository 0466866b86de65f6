"""Taking part in a conversation: sending, stopping and answering."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast
from uuid import uuid4

from stepwire.errors import GatewayError, InvalidInput, Refused, StepwireError
from stepwire.fold.run import Run
from stepwire.fold.tree import Question
from stepwire.sessions.client.reader import Reader
from stepwire.sessions.feeds.feed import PATIENCE
from stepwire.wire.events import (
    Answer,
    Cancel,
    ClientEvent,
    Decision,
    Regenerate,
    UserPart,
    Withdrawal,
)
from stepwire.wire.message import json_text, well_formed
from stepwire.wire.references import File, file_for
from stepwire.wire.ui import Part


class ClientSession(Reader):
    """With a `gateway` URL it can do all that the gateway lets its caller do.

    Without one it only watches, using the key and the ledger in `settings` or the environment.
    """

    _last_input_id: str | None = None

    async def send(self, content: str | Sequence[Part]) -> str:
        """Send text, or text, file and data parts. Returns the id of the run that will reply.

        If the gateway does not take the message, it is withdrawn, so that no model reads it.
        """
        path = self._conversation.tree.path()
        keys = [draft.key for shown in path for draft in shown.drafts]
        empty = [node.id for node, drafts in path[-1:] if isinstance(node, Run) and not drafts]
        place = {"parent": keys[-1] if keys else None, "after_run": empty[0] if empty else None}
        return await self._ask(_user_parts(content, **place))

    async def edit(self, message_id: str, content: str | Sequence[Part]) -> str:
        """Start a branch with a new version of a user's message."""
        node, draft = self._find(message_id)
        if not isinstance(node, Question):
            raise InvalidInput("Only a user's message that started a run can be edited.")
        return await self._ask(_user_parts(content, parent=node.parent, fork_of=draft.key))

    async def regenerate(self, message_id: str | None = None) -> str:
        """Start a branch with a new reply in place of a message or a run, by default the last."""
        if message_id is None and not self.runs:
            raise InvalidInput("There is no reply to regenerate.")
        run = self._conversation.runs_by_id.get(message_id) if message_id else self.runs[-1]
        node, draft = (run, None) if run else self._find(message_id or "")
        if not isinstance(node, Run) or (draft and draft.role != "assistant"):
            raise InvalidInput("Only an assistant's message can be regenerated.")
        keys = [shown.key for shown in node.drafts] or [node.id]
        index = keys.index(draft.key) if draft else 0
        parent = keys[index - 1] if index else node.parent
        event = Regenerate(
            event_id=_new_id(), message_id=_new_id(), parent=parent, regenerates=keys[index]
        )
        return await self._ask([event])

    async def retry(self, run_id: str | None = None) -> str:
        """Carry on from the finished steps of a failed or stopped run: by default, the last.

        Its tool calls stay, and its unfinished text is replaced. Returns the new run's id.
        """
        if run_id is None and not self.runs:
            raise InvalidInput("There is no run to retry.")
        run = self.runs[-1] if run_id is None else self._conversation.runs_by_id.get(run_id)
        if run is None:
            raise InvalidInput(f"The session has no run {run_id!r}.")
        event = Regenerate(
            event_id=_new_id(), message_id=_new_id(), parent=run.parent, retries=run.id
        )
        return await self._ask([event])

    async def steer(self, content: str | Sequence[Part]) -> str:
        """Add a message to the run in progress, for its next model call to read.

        Returns its id, which stays in the run's `unread_steers` if it came too late.
        """
        if not (open_runs := self._conversation.state.runs):
            raise Refused("No run is in progress.")
        run_id = min(open_runs, key=lambda run_id: open_runs[run_id].queued_at)
        parts = _user_parts(content, run_id=run_id)
        await self._publish(*parts)
        return parts[0].ui_id

    async def stop(self, reason: str, run_id: str | None = None) -> Run:
        """Have an `Agent`'s run stop and sum up. Returns it, with its `findings`, at its end."""
        run_id = await self._require_gateway().stop(reason, run_id)
        await self.until(lambda: (run := self._conversation.runs_by_id.get(run_id)) and run.end)
        return self._conversation.runs_by_id[run_id]

    async def cancel(self, run_id: str | None = None) -> None:
        """Stop a run. By default, stop every open one and the last message sent from here."""
        state = self._conversation.state
        cancels = [Cancel(run_id=open_id) for open_id in ([run_id] if run_id else state.runs)]
        if not run_id and self._last_input_id and self._last_input_id not in state.served:
            cancels.append(Cancel(input_id=self._last_input_id))
        gateway = self._require_gateway()
        for cancel in reversed(cancels):  # newest first, so that no queued run gets its turn
            cancel.event_id = _new_id()
            await self._publish(cancel)
        for cancel in cancels:  # last, since the log alone stops a run that is working
            await gateway.invoke(cancel.event_id)

    async def approve(self, call_id: str) -> str:
        """Let a tool call run. Raises `Refused` if it was already decided."""
        return await self._answer(call_id, "approved", None)

    async def deny(self, call_id: str, reason: str | None = None) -> str:
        """Refuse a tool call. The model is told the reason."""
        return await self._answer(call_id, "denied", reason and well_formed(reason))

    async def answer(self, call_id: str, output: Any = None, *, error: str | None = None) -> str:
        """Give the result, or the failure, of a tool that runs on the client."""
        if error is not None:
            return await self._answer(call_id, "error", well_formed(str(error)) or "It failed.")
        if file := file_for(output, json_text(output)):
            await self._require_gateway().upload(file)
            output = file.reference
        return await self._answer(call_id, "result", output)

    async def upload(self, content: bytes, media_type: str, filename: str | None = None) -> Part:
        """Store a file in the session. Returns the part with which to `send` it."""
        media_type = media_type.partition(";")[0].strip().lower()
        url = await self._require_gateway().upload(File(content, media_type))
        part: Part = {"type": "file", "url": url, "mediaType": media_type}
        return {**part, "filename": well_formed(filename)} if filename else part

    async def export(self) -> dict[str, Any]:
        """The session's messages, events and files, as one JSON value."""
        return await self._require_gateway().export()

    async def delete(self) -> None:
        """Erase the session for everyone. Raises `Refused` while a run is in progress."""
        conversation = self._conversation
        await self._require_gateway().delete()
        await self._feed.until(lambda: self._conversation is not conversation, PATIENCE)

    async def _answer(self, call_id: str, decision: Decision, value: Any) -> str:
        for run in reversed(self._conversation.runs_by_id.values()):
            if slot := run.transcript.calls.get(call_id):
                key = slot.draft.key
                answer = Answer(
                    event_id=_new_id(),
                    message_id=key,
                    parent=key,
                    run_id=run.id,
                    call_id=call_id,
                    decision=decision,
                    value=value,
                )
                return await self._act([answer])
        raise Refused(f"The session has no tool call {call_id!r}.")

    async def _ask(self, events: Sequence[UserPart] | Sequence[Regenerate]) -> str:
        gateway, input_id = self._require_gateway(), events[0].message_id
        self._last_input_id = input_id
        await self._publish(*events)
        try:
            return await gateway.invoke(events[-1].event_id)
        except (GatewayError, Refused):
            with suppress(StepwireError):  # with no run, it is in no prompt even so
                withdrawal = Withdrawal(event_id=_new_id(), input_id=input_id, withdrawn="refused")
                await self._publish(withdrawal)
            state = self._conversation.state
            if input_id in state.served and input_id not in state.withdrawn:
                return state.served[input_id]  # only the gateway's replies were lost
            raise

    async def _act(self, events: Sequence[ClientEvent]) -> str:
        gateway = self._require_gateway()
        await self._publish(*events)
        return await gateway.invoke(events[-1].event_id)

    async def _publish(self, *events: ClientEvent) -> None:
        # A message from a session that has not read the conversation would start a new branch.
        self._require_open()
        await self._feed.publish(*events)


def _new_id() -> str:
    return str(uuid4())


def _checked_part(part: object) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": well_formed(text)}
        case {"type": "file", "url": str(), "mediaType": str()}:
            return cast(Part, part)
        case {"type": str(kind), "data": _} if kind.startswith("data-"):
            return cast(Part, part)
    raise InvalidInput(f"This is not a text, file or data part: {part!r:.200}")


def _user_parts(content: str | Sequence[Part], **placement: Any) -> list[UserPart]:
    if not isinstance(content, Sequence):
        raise InvalidInput(f"A message is text or a list of parts, not {type(content).__name__}.")
    given = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts = [_checked_part(part) for part in given]
    if not any(part["type"] != "text" or part["text"].strip() for part in parts):
        raise InvalidInput("A message cannot be empty.")
    event_id, key = _new_id(), _new_id()
    return [
        UserPart(event_id=event_id, message_id=key, ui_id=key, part=part, **placement)
        for part in parts
    ]
