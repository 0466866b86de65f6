"""One model's reply to a conversation, with the prompt changed until the provider takes it."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from cachetools import TTLCache

from stepwire.fold.order import ChatMessage, answerable, in_order
from stepwire.fold.prompt import exchanges, prompt_drafts
from stepwire.fold.transcript import Draft
from stepwire.media import Media
from stepwire.sessions.agent.loading import load_exchanges, notice
from stepwire.sessions.agent.step import Step
from stepwire.wire.chunks import Chunk, DataChunk
from stepwire.wire.message import json_text
from stepwire.wire.usage import Usage
from stepwire_temporal.models import Model, ModelRequest, ToolSpec
from stepwire_temporal.models.calling import name_of, stream_reply
from stepwire_temporal.models.errors import PromptTooLong, RequestRefused
from stepwire_temporal.prompts import refusals
from stepwire_temporal.prompts.compaction import Compactor, LoadedExchange, Summary, find_summary
from stepwire_temporal.prompts.length import Calibration, text_tokens, tokens_of
from stepwire_temporal.prompts.trimming import Trim, fit, trim_prompt
from stepwire_temporal.runs.activity import ActivityRun

log = logging.getLogger(__name__)

_MAX_OVERFLOWS = 8
_KEEP_ALIVE_SECONDS = 0.25
_BRACKETS = ("start", "start-step", "finish-step", "finish")
_TRIMMED = "Part of the conversation was left out: it is too long for the model."

_calibrations: TTLCache[tuple[str, str], Calibration] = TTLCache(10_000, ttl=3600)
"""By session and model. A worker that lacks one pays for it with a refused request, at most."""


@dataclass(frozen=True)
class Prompt:
    """What a model is asked, besides the conversation.

    Args:
        options: Passed to the model with each request.
        final_request: A last user's message, which the model must answer in words.
        prompt_tokens: How long a prompt may be. By default, 80% of the model's context window.
        trim: Shortens a longer prompt. By default, the older turns are summed up.
    """

    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    final_request: str | None = None
    prompt_tokens: int | None = None
    trim: Trim | None = None

    async def reply(
        self, run: ActivityRun, step: Step, model: Model
    ) -> AsyncGenerator[Chunk | str, None]:
        """The model's reply to the step's conversation, after notices of what it was not given.

        A prompt that is refused for its length or its content is changed, and sent again.
        """
        fitting = _Fitting(self, run, step, model)
        chunk: Any
        while True:
            making = asyncio.create_task(fitting.request())
            async with aclosing(_keep_alive(making, fitting.heard)) as blanks:
                async for blank in blanks:
                    yield blank
            request = making.result()
            held: list[Any] | None = []  # until the reply has content
            try:
                async with aclosing(stream_reply(model, request, fitting.count)) as chunks:
                    async for chunk in chunks:
                        if held is None:
                            yield chunk
                        elif isinstance(chunk, dict) and chunk.get("type") in _BRACKETS:
                            held.append(chunk)
                        else:
                            for each in (*fitting.accept(), *held, chunk):
                                yield each
                            held = None
            except (PromptTooLong, RequestRefused) as error:
                if held is None or not await fitting.change_after(error):
                    raise
                continue
            is_blocked = any(each.get("finishReason") == "content-filter" for each in held or ())
            if not (is_blocked and await fitting.change_after(None)):
                for each in held or ():
                    yield each
                return


async def _keep_alive(work: asyncio.Task[Any], heard: asyncio.Event) -> AsyncGenerator[str, None]:
    """Empty texts while `work` is heard from, so that a long summary is not taken for silence."""
    try:
        while not work.done():
            await asyncio.wait([work], timeout=_KEEP_ALIVE_SECONDS)
            if heard.is_set():
                heard.clear()
                yield ""
    finally:
        if work.cancel():
            await asyncio.gather(work, return_exceptions=True)


class _Fitting:
    """The prompts that one model call tries."""

    def __init__(self, prompt: Prompt, run: ActivityRun, step: Step, model: Model) -> None:
        self._prompt, self._run, self._step, self._model = prompt, run, step, model
        self._name = name_of(model)
        self.heard = asyncio.Event()
        """Set while a summary is streaming."""
        self._read()
        schemas = [[tool.name, tool.description, tool.parameters] for tool in prompt.tools]
        self._tool_tokens = text_tokens(json_text(schemas))
        self._calibration = _calibrations.get((run.session_name, self._name), Calibration())
        self._overflows: list[PromptTooLong] = []
        self._too_long = math.inf
        """The estimate of the latest prompt that overflowed."""
        self._guesses: Iterator[refusals.Guess] | None = None
        self._guess: refusals.Guess = []
        # These describe the latest request.
        self._sent: dict[str, list[ChatMessage]] = {}
        self._notices: list[DataChunk] = []
        self._estimate = 0

    async def request(self) -> ModelRequest:
        prompt = self._prompt
        system = [{"role": "system", "content": prompt.instructions}] if prompt.instructions else []
        limit = self._limit
        summary, messages = await self._conversation(limit - tokens_of(system))
        # A summary is the oldest message, which trimming would leave out first.
        lead = [summary.message] if summary else []
        whole = in_order([*system, *messages])
        room = max(limit - tokens_of(lead), limit // 2)
        fitted = await fit(whole, room, prompt.trim or trim_prompt)
        if fitted != whole:
            self._notices.append(notice(f"{self._run.record.first_id} trimmed", _TRIMMED))
        sent = answerable([*lead, *fitted, {"role": "user", "content": prompt.final_request}])
        self._estimate = tokens_of(sent) + self._tool_tokens
        if self._estimate >= self._too_long:
            raise self._overflows[-1]  # it cannot be made shorter
        # Only now, since what is read to look for another prompt may never be sent.
        own = self._run.record.transcript.drafts
        self._step.take_steers({each.id for each in self._drafts if each.key in own})
        choice: Any = "none" if prompt.final_request else "auto"
        return ModelRequest(sent, prompt.tools, choice, prompt.options)

    def accept(self) -> list[DataChunk]:
        """The provider took the request. Returns what viewers have yet to be told of it."""
        if self._overflows:
            self._remember(self._calibration)
        return refusals.to_tell(self._guess, self._notices, self._drafts)

    def count(self, usage: Usage) -> None:
        self._step.add_usage(usage)
        # In a short prompt, what the provider adds to each would outweigh the rest.
        if not usage.estimated and usage.input_tokens and self._estimate > self._limit // 4:
            self._remember(self._calibration.counted(self._estimate, usage.input_tokens))

    async def change_after(self, error: PromptTooLong | RequestRefused | None) -> bool:
        """Whether another prompt is worth a try. No `error` means that a filter blocked it."""
        if isinstance(error, PromptTooLong):
            self._overflows.append(error)
            self._too_long = self._estimate
            self._calibration = self._calibration.refused(self._estimate, error)
            return len(self._overflows) <= _MAX_OVERFLOWS
        if not self._exchanges or (error and error.about == "options"):
            return False
        if self._guesses is None:
            await self._read_more(whole=True)  # a guess may leave out all from the first message on
            self._guesses = refusals.guesses(
                self._name,
                self._drafts,
                self._exchanges,
                self._sent,
                self._question,
                error=error,
                follows_failure=refusals.follows_failure(self._run.session, self._run.record),
            )
        if (guess := next(self._guesses, None)) is None:
            return False
        how = f"without some {guess[0].what}" if guess else "as it was"
        message = "%s refused a prompt of session %s, which is sent again %s."
        log.warning(message, self._name, self._run.session_name, how)
        self._guess = guess
        return True

    async def _conversation(self, room: int) -> tuple[Summary | None, list[ChatMessage]]:
        """The summary that holds, made now if it is due, and the messages that it leaves."""
        prompt = self._prompt
        while True:
            known = [*self._refusals, *self._guess]
            refused = refusals.refused_keys(known, "messages", self._exchanges)
            usable = refusals.without(self._exchanges, refused)
            keys = [] if prompt.trim else [each.key for each in usable if each.key not in refused]
            summary = find_summary(self._run, keys)
            if self._has_all_for(summary) or not await self._read_more(whole=bool(prompt.trim)):
                break
        refused_files = refusals.refused_keys(known, "files", self._exchanges)
        loaded = await self._load(summary, usable, refused_files)
        size = tokens_of(chain(*self._sent.values(), [summary.message] if summary else []))
        # Findings have no time for a summary, and none would make up for outsize instructions.
        if size > room > self._limit // 4 and not (prompt.trim or prompt.final_request):
            compactor = Compactor(self._run, self._model, prompt.options, self.heard)
            await compactor.compact(
                summary, loaded, room=room, question=self._question, refused=refused
            )
            if (newer := find_summary(self._run, keys)) != summary:
                await self._load(summary := newer, usable, refused_files)
        return summary, [*chain(*self._sent.values())]

    def _read(self) -> None:
        """Take the conversation from the feed, which may have only its recent turns."""
        self._is_whole = self._run.feed.is_whole
        drafts = prompt_drafts(self._run.feed.conversation.tree, self._run.record)
        self._drafts = [*filter(self._run.may_read, drafts)]
        self._exchanges = exchanges(self._drafts)
        self._refusals = [*refusals.known_refusals(self._drafts, self._name)]

    def _has_all_for(self, summary: Summary | None) -> bool:
        """Whether older turns than those that were read would leave the prompt as it is."""
        if summary is None:
            return False
        needed = {*summary.kept, *(each.first for each in self._refusals)}
        return needed <= {each.key for each in self._exchanges}

    async def _read_more(self, *, whole: bool) -> bool:
        """Read older turns too. False if there are none."""
        feed = self._run.feed
        await (feed.recall() if whole else feed.recall_more())
        if self._is_whole:
            return False
        await self._run.check_inputs()
        self._read()
        return True

    async def _load(
        self, summary: Summary | None, usable: list[Draft], refused_files: set[str]
    ) -> list[LoadedExchange]:
        rest = summary.rest_of(usable) if summary else usable
        media = getattr(self._model, "media", None) or Media()
        messages, self._notices = await load_exchanges(self._run.feed, rest, media, refused_files)
        loaded = [*zip(rest, messages, strict=True)]
        self._sent = {exchange.key: its_messages for exchange, its_messages in loaded}
        return loaded

    @property
    def _limit(self) -> int:
        return self._calibration.limit(
            self._prompt.prompt_tokens, self._model.context_tokens, self._tool_tokens
        )

    @property
    def _question(self) -> str:
        return refusals.question_key(self._run.session, self._run.record, self._exchanges)

    def _remember(self, calibration: Calibration) -> None:
        _calibrations[self._run.session_name, self._name] = calibration
