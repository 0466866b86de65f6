"""Taking part in a conversation: sending, stopping and answering."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stepwire.errors import GatewayError, Refused, StepwireError
from stepwire.fold import inputs
from stepwire.fold.run import Run
from stepwire.sessions.client.reader import Reader
from stepwire.sessions.feeds.feed import OUTAGE_SECONDS
from stepwire.wire.events import (
    Answer,
    Cancel,
    ClientEvent,
    Decision,
    Regenerate,
    UserPart,
)
from stepwire.wire.identity import has_role, may
from stepwire.wire.message import json_text, well_formed
from stepwire.wire.ui import Part
from stepwire.wire.values import File, file_for

_REFUSALS = (401, 403, 429)


class ClientSession(Reader):
    """A client's side of one conversation. Use it in `async with`. It reconnects by itself.

    Args:
        session_name: The conversation. A new name begins a new one.
        gateway: The gateway's URL. Without one, the session only watches.
        headers: Sent with each request, for the gateway's `authorize`.
        settings: With no `gateway`: the key and the ledger. The default reads the environment.
    """

    _last_input_id: str | None = None

    async def send(self, content: inputs.Content, *, metadata: inputs.Metadata = None) -> str:
        """Send text, or text, file and data parts. Returns the id of the run that will reply.

        If the gateway does not take the message, it is withdrawn, so that no model reads it.
        """
        return await self._ask(inputs.user_message(self._conversation, content, metadata=metadata))

    async def edit(
        self, message_id: str, content: inputs.Content, *, metadata: inputs.Metadata = None
    ) -> str:
        """Start a branch with a new version of a user's message."""
        parts = inputs.user_message(
            self._conversation, content, edits=message_id, metadata=metadata
        )
        return await self._ask(parts)

    async def regenerate(self, message_id: str | None = None) -> str:
        """Start a branch with a new reply in place of a message or a run, by default the last."""
        return await self._ask([inputs.regeneration(self._conversation, message_id)])

    async def retry(self, run_id: str | None = None) -> str:
        """Carry on from the finished steps of a failed or stopped run: by default, the last.

        Its tool calls stay, and its unfinished text is replaced. Returns the new run's id.
        """
        return await self._ask([inputs.retry(self._conversation, run_id)])

    async def steer(self, content: inputs.Content, *, metadata: inputs.Metadata = None) -> str:
        """Add a message to the run in progress, for its next model call to read.

        Returns its id, which stays in the run's `unread_steers` if it came too late.
        """
        if not (open_runs := self._conversation.state.stoppable):
            raise Refused("No run is in progress.")
        parts = inputs.user_parts(content, metadata=metadata, run_id=open_runs[0])
        await self._publish(*parts)
        return parts[0].ui_id

    async def stop(self, reason: str, run_id: str | None = None) -> Run:
        """Have an `Agent`'s run stop and sum up. Returns it, with its `findings`, at its end."""
        run_id = await self._require_gateway().stop(reason, run_id)
        await self.until(lambda: (run := self._conversation.runs_by_id.get(run_id)) and run.end)
        return self._conversation.runs_by_id[run_id]

    async def cancel(self, run_id: str | None = None) -> None:
        """Stop a run. By default, stop every open one, and each message that waits for one."""
        state = self._conversation.state
        cancels = [
            inputs.cancellation(run_id=each) for each in ([run_id] if run_id else state.stoppable)
        ]
        if not run_id:
            cancels += (inputs.cancellation(input_id=each) for each in self._unanswered())
        self._require_gateway()
        for cancel in reversed(cancels):  # newest first, so that no queued run gets its turn
            await self._publish(cancel)
        for cancel in cancels:  # last, since the log alone stops a run that is working
            await self._announce(cancel)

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

    async def rename(self, title: str) -> None:
        """Give the session the title under which it is listed."""
        await self._require_gateway().rename(title)

    async def delete(self) -> None:
        """Erase the session for everyone. Raises `Refused` while a run is in progress."""
        conversation = self._conversation
        await self._require_gateway().delete()
        await self._feed.until(lambda: self._conversation is not conversation, OUTAGE_SECONDS)

    def _unanswered(self) -> list[str]:
        """The messages that may yet get a run. The last from here may still be on its way."""
        state = self._conversation.state
        input_ids = dict.fromkeys(filter(None, [*state.waiting, self._last_input_id]))
        return [key for key in input_ids if not (key in state.served or key in state.early_cancels)]

    async def _answer(self, call_id: str, decision: Decision, value: Any) -> str:
        gateway = self._require_gateway()
        answer = inputs.answer(self._conversation, call_id, decision, value)
        # A published approval stands, so `authorize` has its say first: our token may be old.
        if decision == "approved":
            token = await self._feed.with_retries(gateway.token)
            if not may(token.client_id, "approve"):
                raise Refused("This caller may not answer this tool call.")
            run = self._conversation.state.runs.get(answer.run_id)
            role = run.calls[call_id].approver if run else None
            if role and not has_role(token.client_id, role):
                raise Refused(f"Only a caller with the role {role!r} may decide this tool call.")
        await self._publish(answer)
        return await self._announce(answer) or answer.run_id

    async def _announce(self, event: Answer | Cancel) -> str:
        """POST an event that stands even if that is refused. Gives the run's id, if it is not."""
        try:
            return await self._require_gateway().invoke(event.event_id)
        except GatewayError as error:
            if error.status not in _REFUSALS:
                raise
        return ""  # the gateway's watch on the session acts on it

    async def _ask(self, events: Sequence[UserPart] | Sequence[Regenerate]) -> str:
        gateway, input_id = self._require_gateway(), events[0].message_id
        self._last_input_id = input_id
        await self._publish(*events)
        try:
            return await gateway.invoke(events[-1].event_id)
        except (GatewayError, Refused):
            with suppress(StepwireError):  # with no run, it is in no prompt even so
                if input_id not in self._conversation.state.withdrawn:  # by the gateway
                    await self._publish(inputs.withdrawal(input_id, "refused"))
            state = self._conversation.state
            if input_id in state.served and input_id not in state.withdrawn:
                return state.served[input_id]  # only the gateway's replies were lost
            raise

    async def _publish(self, *events: ClientEvent) -> None:
        # A message from a session that has not read the conversation would start a new branch.
        self._require_open()
        await self._feed.publish(*events)
