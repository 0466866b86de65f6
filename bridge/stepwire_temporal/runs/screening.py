"""`on_input`: a user's message is kept out of every prompt until the hook has passed it.

A client can publish on the channel whenever it likes, so the check is made where a message is
read. A refusal is an event in the log. What has passed is a record in the ledger, and a message
counts there by the serial of its newest part, so that one which grows is checked again.
"""

import asyncio
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, cast
from uuid import uuid4
from weakref import WeakKeyDictionary

from stepwire.errors import Reject, RunCancelled
from stepwire.failures import publishable, report_failure
from stepwire.fold.conversation import Conversation
from stepwire.fold.prompt import drafts_before
from stepwire.fold.run import FINDINGS_STEP, STOP_STEP, Run
from stepwire.fold.transcript import Draft, Entry
from stepwire.fold.tree import Tree
from stepwire.sessions.agent.run import AgentRun
from stepwire.wire.events import Output, UserPart, Withdrawal
from stepwire.wire.identity import AGENT_ID, caller_id
from stepwire.wire.ui import Part
from stepwire.wire.values import file_id, referenced_id
from stepwire_temporal.runs.callers import context_of
from stepwire_temporal.runs.functions import call_function
from stepwire_temporal.runs.hooks import OnInput, UserMessage

PASSED_RECORD = "inputs.passed"
_CHILD_REPORT = re.compile(r"child-[0-9a-f]{24}-report")
_MAX_REFUSAL_LENGTH = 1000
_STOP_SECONDS = 2
_QUESTION_SECONDS = 10
_NO_REASON = "The message was refused."
_MISSING_FILE = "The message has a file that was never uploaded."

_known_to_pass: WeakKeyDictionary[Conversation, set[str]] = WeakKeyDictionary()
"""What a worker's activities have read of each record, which only grows."""


class Screen:
    """What one attempt at an activity may read of its users' messages."""

    def __init__(self, run: AgentRun, on_input: OnInput) -> None:
        self._run = run
        self._on_input = on_input
        self._passed = _known_to_pass.setdefault(run.feed.conversation, set())
        self._is_loaded = False

    def allows(self, draft: Draft) -> bool:
        if (event := draft.input) is None:
            return True
        return not draft.refusal and (event.serial in self._passed or _is_report(event))

    async def check(self, *, steers: bool) -> None:
        """Pass or refuse each message of the prompt. Ends the run if its question is refused.

        Args:
            steers: Whether that includes the run's own steers.
        """
        run = self._run
        if not self._is_loaded and any(self._unchecked(steers=True, judged=set())):
            await self._load()
        judged: set[str] = set()  # so that the loop ends even if a refusal does not count
        while draft := next(self._unchecked(steers, judged), None):
            judged.add(_input(draft).serial)
            async with run.abort_signal.interrupting():
                await self._judge(draft)
            if run.abort_signal.aborted:
                run.check()
                raise RunCancelled("The run was stopped.")
        if await self._end_if_refused():
            raise RunCancelled("The run's message was refused.")

    async def check_question(self) -> None:
        """Before the run takes its turn: end it if its question is refused.

        A hook that fails or is slow holds no turn up, since `check` asks it again.
        """
        run = self._run
        try:
            async with asyncio.timeout(_QUESTION_SECONDS), run.abort_signal.interrupting():
                await self._load()
                question = run.session.asked(run.record)
                if question and not (question.refusal or self.allows(question)):
                    await self._judge(question)
        except Exception as error:
            report_failure(error, what="on_input, which will be called again,")
        await self._end_if_refused()

    async def _end_if_refused(self) -> bool:
        question = self._run.session.asked(self._run.record)
        if refusal := question and question.refusal:
            await self._run.end("error", error=refusal)
        return bool(refusal)

    async def allows_reason(self, reason: str, sender: str) -> bool:
        """Whether a model may read the reason for a caller's stop. No hook can hold a stop up."""
        run = self._run
        message = UserMessage(
            id=f"{run.record.first_id}-stop",
            kind="stop",
            sender=sender,
            text=reason,
            parts=[{"type": "text", "text": reason}],
        )
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await call_function(self._on_input, await context_of(run.feed, run.record), message)
        except Reject:
            return False
        except Exception as error:
            report_failure(error, what="on_input")
            return False
        return True

    def _unchecked(self, steers: bool, judged: set[str]) -> Iterator[Draft]:
        record = self._run.record
        for draft in drafts_before(self._tree, record):
            is_due = not self.allows(draft) and _input(draft).serial not in judged
            if is_due and (steers or draft not in record.drafts):
                yield draft

    async def _judge(self, draft: Draft) -> None:
        run, event, parts = self._run, _input(draft), draft.message["parts"]
        if await self._lacks_file(parts):  # which could be uploaded once the message had passed
            await self._refuse(event, _MISSING_FILE)
            return
        owner = run.record if draft is run.session.asked(run.record) else self._run_of(draft)
        context, message = await context_of(run.feed, owner), await self._message(draft, parts)
        try:
            await call_function(self._on_input, context, message)
        except Reject as rejection:
            await self._refuse(event, publishable(str(rejection)).strip() or _NO_REASON)
        except Exception as error:
            if owner is run.record:
                raise
            # Or one message that the hook cannot take would fail every later run.
            await self._refuse(event, report_failure(error, what="on_input"))
        else:
            await self._load()  # another worker may have passed others meanwhile
            passed = sorted({*self._passed, event.serial})
            await run.feed.ledger.records.put(run.session_name, PASSED_RECORD, "", passed)
            self._passed.add(event.serial)

    async def _lacks_file(self, parts: list[Part]) -> bool:
        named = {file_id(part.get("url", "")) or referenced_id(part.get("data")) for part in parts}
        feed, wanted = self._run.feed, named - {None}
        return bool(wanted and wanted - set(await feed.ledger.files.ids(feed.name)))

    async def _refuse(self, event: UserPart, reason: str) -> None:
        await refuse(self._run, event.message_id, reason)

    async def _load(self) -> None:
        feed = self._run.feed
        # A tool's few attempts would not outlast a database's restart.
        read = partial(feed.ledger.records.get, feed.name, PASSED_RECORD, "")
        if record := await feed.with_retries(read):
            self._passed.update(record.value)
        else:  # what models read before the app had the hook stands
            await feed.recall()
            self._passed.update(each.input.serial for each in _read(self._tree) if each.input)
        self._is_loaded = True

    async def _message(self, draft: Draft, parts: list[Part]) -> UserMessage:
        run, event = self._run, _input(draft)
        parts = [
            part | {"data": await run.resolve(part["data"])} if "data" in part else {**part}
            for part in parts
        ]
        items: list[dict[str, Any]] = []
        for part in parts:  # one at a time, since a prompt has room for only so many files
            for each in await run.session.prompt([{"id": "", "role": "user", "parts": [part]}]):
                content = each["content"]
                items += [{"text": content}] if isinstance(content, str) else content
            if "url" in part and "text" not in items[-1]:
                items += ({"text": label} for label in _labels(part))
        texts = [item["text"] for item in items if "text" in item]
        # A graph takes its input from a data part, and any workflow may prompt one.
        texts += _strings([part.get("data") for part in parts])
        return UserMessage(
            id=draft.id,
            kind="steer" if event.run_id else "edit" if event.fork_of else "message",
            sender=caller_id(event.run_client_id if event.sender == AGENT_ID else event.sender),
            text="\n\n".join(dict.fromkeys(texts)),
            files=[_url_of(item) for item in items if "text" not in item],
            parts=parts,
            metadata=dict(draft.metadata or {}),
        )

    @property
    def _tree(self) -> Tree:
        return self._run.feed.conversation.tree

    def _run_of(self, draft: Draft) -> Run:
        """The run that a steer was sent to, or else the first that answers a question."""
        owner = self._tree.owners[_input(draft).message_id]
        return owner if isinstance(owner, Run) else cast(Run, owner.replies[0])


async def refuse(run: AgentRun, message_id: str, reason: str) -> None:
    """Show a user's message as refused, and keep it out of every prompt."""
    await run.feed.publish(
        Withdrawal(
            event_id=str(uuid4()),
            input_id=message_id,
            withdrawn="refused",
            refusal=reason[:_MAX_REFUSAL_LENGTH],
        )
    )


def _input(draft: Draft) -> UserPart:
    return cast(UserPart, draft.input)


def _is_report(event: UserPart) -> bool:
    """A child's outcome reaches its parent as a steer, but it is no user's word."""
    is_own = event.sender == AGENT_ID and not event.run_client_id
    return is_own and bool(_CHILD_REPORT.match(event.message_id))


def _read(tree: Tree) -> Iterator[Draft]:
    """The users' messages that a model has answered."""
    for run in tree.siblings:
        if isinstance(run, Run) and any(map(_is_answer, run.transcript.entries)):
            unread = run.transcript.pending_steers
            yield from (draft for draft in run.drafts if draft.key not in unread)
            if question := tree.question_of(run):
                yield question.draft


def _is_answer(entry: Entry) -> bool:
    """A stop and a run's end write to a run that may have read nothing."""
    return isinstance(entry, Output) and entry.step_id not in (None, STOP_STEP, FINDINGS_STEP)


def _url_of(item: dict[str, Any]) -> str:
    url: str = item["image_url"]["url"] if "image_url" in item else item["file"]["file_data"]
    return url


def _labels(file: Part) -> list[str]:
    """An image's or a PDF's name and link, which a model that cannot take it gets as text."""
    link = file["url"] if file["url"].startswith("https://") else None
    return [str(label) for label in (file.get("filename"), link) if label]


def _strings(value: Any) -> list[str]:
    """All the text in a JSON value, however deep."""
    found, rest = [], [value]
    while rest:
        value = rest.pop()
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict | list):
            rest += reversed(value.values() if isinstance(value, dict) else value)
    return found
