"""One model call's events as UI chunks, with its usage and its failures."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_ai import exceptions
from pydantic_ai import messages as native

from stepwire import Step, Usage
from stepwire_temporal import (
    History,
    ModelError,
    PromptTooLong,
    RequestRefused,
    ToolPolicy,
    cost_of,
    metered,
    model_error,
)
from stepwire_temporal.adapters.pydantic_ai.capabilities import DECLARED

_Reason = Literal["stop", "length", "content-filter"]
_REASONS: dict[str, _Reason] = {"length": "length", "content_filter": "content-filter"}
_NETWORK_PACKAGES = ("httpx", "httpx2", "httpcore", "httpcore2", "openai", "anthropic", "botocore")
_SAY_WHY_THEY_END = ("anthropic", "azure", "deepseek", "openai")
_HIDDEN = "[Not shown.]"


@dataclass
class _ShownCall:
    """A call as viewers have it. `arguments` is as much as has been shown."""

    id: str
    name: str
    arguments: str = ""


class ShownReply:
    """What viewers have been shown of a model call."""

    def __init__(self, step: Step, history: History, policies: Mapping[str, ToolPolicy]) -> None:
        self.has_begun = False
        """Whether the provider has sent anything."""
        self.is_whole = False
        self.finish_reason: _Reason = "stop"
        self._step, self._history, self._policies = step, history, policies
        self._tools: Any = None
        self._response: native.ModelResponse | None = None
        self._is_shown = False
        self._text = ""
        self._calls: list[_ShownCall] = []
        self._growing: dict[int, _ShownCall] = {}
        self._hosted: dict[str, str] = {}

    async def stream(self, node: Any, ctx: Any) -> None:
        """Make the node's request, and show the reply as it comes. A Stop closes it."""
        messages = (*ctx.state.message_history, node.request)
        prompt = [getattr(part, "content", "") for message in messages for part in message.parts]
        name = f"{ctx.deps.model.system}/{ctx.deps.model.model_name}"
        await self._step.pipe(metered(self._chunks(node, ctx), name, prompt, self._count))

    async def settle(self, text: str, calls: list[native.ToolCallPart]) -> list[str]:
        """Show this instead, if the agent's hooks or validators left the reply otherwise.

        Returns the log's id for each of the calls.
        """
        wanted = [(call.tool_name, self._arguments(call)) for call in calls]
        is_same = wanted == [(streamed.name, streamed.arguments) for streamed in self._calls]
        chunks: list[Any]
        if is_same and (text.startswith(self._text) or text == self._text.strip()):
            text = text[len(self._text) :]
            chunks = [text] if text or self._is_shown else [{"type": "start-step"}]
        else:
            await self._step.restart()
            await self._step.load_messages()  # the new attempt has to take in the steers too
            self._calls = []
            chunks = [{"type": "start-step"}, text, *self._complete(calls)]
        for chunk in chunks:
            self._step.write(chunk)
        return [streamed.id for streamed in self._calls]

    async def withdraw(self) -> None:
        if self._text or self._calls:
            await self._step.withdraw()

    async def _chunks(self, node: Any, ctx: Any) -> AsyncGenerator[Any, None]:
        events = None
        try:
            async with node.stream(ctx) as events:
                self._tools = ctx.deps.tool_manager
                async for event in events:
                    self.has_begun = True
                    yield ""  # any event shows that the model is not silent
                    for chunk in self._event(event):
                        self._is_shown = True
                        yield chunk
                self.is_whole = True
        except Exception as error:
            if failure := provider_failure(error, streaming=self.has_begun):
                raise failure from error
            raise
        finally:
            self._response = events and events.response
        response = events.response
        if _broke_off(response, ctx.deps.model):
            raise ModelError("The model's reply broke off", detail="It had no finish reason.")
        for chunk in self._complete(function_calls(response, self._tools)):
            yield chunk
        for call_id in self._hosted.values():  # or the loop would take them for its own
            yield _hosted_result(call_id, None)
        self.finish_reason = _REASONS.get(response.finish_reason, "stop")
        if response.usage.input_tokens or response.usage.output_tokens:
            yield {"type": "finish-step", "usage": usage_of(response.usage).counts}

    def _count(self, usage: Usage) -> None:
        """A fallback may have answered in place of the model that was asked."""
        response = self._response
        if response and response.provider_name and response.model_name:
            usage = replace(usage, model=f"{response.provider_name}/{response.model_name}")
            with suppress(LookupError):  # pydantic-ai knows no price either
                usage = replace(usage, cost=cost_of(usage) or usage.cost)
                if usage.cost is None and not usage.estimated:
                    usage = replace(usage, cost=float(response.cost().total_price))
        self._step.add_usage(usage)

    def _event(self, event: Any) -> Iterator[Any]:
        match event:
            case (
                native.PartStartEvent(part=native.TextPart(content=text))
                | native.PartDeltaEvent(delta=native.TextPartDelta(content_delta=text))
            ):
                self._text += text
                yield from filter(None, [text])
            case (
                native.PartStartEvent(part=native.ThinkingPart(content=text))
                | native.PartDeltaEvent(delta=native.ThinkingPartDelta(content_delta=text))
            ):
                if text:
                    yield {"type": "reasoning-delta", "id": str(event.index), "delta": text}
            case native.PartEndEvent(part=native.ThinkingPart(content=text)) if text:
                yield {"type": "reasoning-end", "id": str(event.index)}
            case native.PartStartEvent(part=native.ToolCallPart() as call):
                if not _is_output(call, self._tools) and event.index not in self._growing:
                    yield self._start_call(call)
                    if not self._is_private(call):
                        self._growing[event.index] = self._calls[-1]
                        yield from _grow(self._calls[-1], call.args)
            case native.PartDeltaEvent(delta=native.ToolCallPartDelta(args_delta=piece)):
                if event.index in self._growing:
                    yield from _grow(self._growing[event.index], piece)
            case native.PartEndEvent(part=native.NativeToolCallPart() as call):
                self._hosted[call.tool_call_id] = call_id = self._history.unique_id("")
                hosted = {"toolCallId": call_id, "providerExecuted": True}
                given = {"toolName": call.tool_name, "input": call.args_as_dict()}
                yield {"type": "tool-input-available", **hosted, **given}
            case native.PartStartEvent(part=native.NativeToolReturnPart() as result):
                if result.tool_call_id in self._hosted:
                    yield _hosted_result(self._hosted.pop(result.tool_call_id), shown(result))
            case native.PartStartEvent(part=native.FilePart(content=file)):
                yield {"type": "file", "url": file.data_uri, "mediaType": file.media_type}

    def _start_call(self, call: native.ToolCallPart) -> Any:
        self._calls.append(
            streamed := _ShownCall(self._history.unique_id(call.tool_call_id), call.tool_name)
        )
        return {"type": "tool-input-start", **self._fields(streamed)}

    def _complete(self, calls: list[native.ToolCallPart]) -> Iterator[Any]:
        for index, call in enumerate(calls):
            if index == len(self._calls):
                yield self._start_call(call)
            streamed = self._calls[index]
            yield from _grow(streamed, self._arguments(call)[len(streamed.arguments) :])
            yield {"type": "tool-input-available", **self._fields(streamed)}

    def _fields(self, streamed: _ShownCall) -> dict[str, Any]:
        definition = self._tools and self._tools.get_tool_def(streamed.name)
        policy = self._policies.get(streamed.name, ToolPolicy())
        if definition and definition.metadata == DECLARED:
            policy = ToolPolicy(browser=True)
        return {"toolCallId": streamed.id, "toolName": streamed.name, **policy.marks}

    def _arguments(self, call: native.ToolCallPart) -> str:
        """The model's own text, even if that is no JSON."""
        if self._is_private(call) or not call.args:
            return "{}"
        return call.args if isinstance(call.args, str) else call.args_as_json_str()

    def _is_private(self, call: native.ToolCallPart) -> bool:
        definition = self._tools and self._tools.get_tool_def(call.tool_name)
        return bool(definition and definition.ui_visibility == "private")


def function_calls(response: native.ModelResponse, tools: Any) -> list[native.ToolCallPart]:
    """The calls that are not of an output tool."""
    return [call for call in response.tool_calls if not _is_output(call, tools)]


def shown(result: Any) -> Any:
    """What viewers get of a tool's result."""
    if result.ui_visibility in ("redacted", "private"):
        return _HIDDEN
    if result.outcome != "success":
        return result.model_response_str(wrap_if_error=False)
    items = [_shown_item(each) for each in result.content_items(mode="jsonable")]
    return items if isinstance(result.content, list | tuple) else next(iter(items), None)


def usage_of(counts: Any) -> Usage:
    return Usage(
        input_tokens=counts.input_tokens,
        output_tokens=counts.output_tokens,
        cached_tokens=counts.cache_read_tokens,
        cache_write_tokens=counts.cache_write_tokens,
        reasoning_tokens=counts.output_reasoning_tokens,
    )


def provider_failure(error: Exception, *, streaming: bool) -> ModelError | None:
    """`error` as a `ModelError`, if it is the provider or the connection to it that failed."""
    if isinstance(error, exceptions.FallbackExceptionGroup):
        failures = [provider_failure(each, streaming=streaming) for each in error.exceptions]
        return max(filter(None, failures), key=lambda each: each.outage, default=None)
    is_network = streaming and type(error).__module__.partition(".")[0] in _NETWORK_PACKAGES
    if not (is_network or isinstance(error, exceptions.ModelAPIError)):
        return None
    failure = model_error(error, streaming=streaming)
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return PromptTooLong(detail=failure.detail)
    # One that pydantic-ai refuses to send has no status, and would pass for a lost connection.
    if failure.retryable and isinstance(error, exceptions.ModelRequestRejectedError):
        message = "The model does not accept the agent's settings or tools"
        return RequestRefused(message, about="options", detail=failure.detail)
    return failure


def _broke_off(response: native.ModelResponse, model: Any) -> bool:
    """pydantic-ai takes a stream that simply ends for a whole reply, and makes up its reason."""
    has_reason = {"finish_reason", "refusal"} & {*(response.provider_details or ())}
    if has_reason or response.provider_name not in _SAY_WHY_THEY_END:
        return False
    with suppress(NotImplementedError):  # a `FallbackModel` has no profile
        return bool(model.profile.get("openai_chat_streaming_requires_finish_reason", True))
    return True


def _is_output(call: native.ToolCallPart, tools: Any) -> bool:
    definition = tools.get_tool_def(call.tool_name)
    return bool(definition and definition.kind == "output")


def _grow(streamed: _ShownCall, piece: Any) -> Iterator[Any]:
    if piece and isinstance(piece, str):
        streamed.arguments += piece
        yield {"type": "tool-input-delta", "toolCallId": streamed.id, "inputTextDelta": piece}


def _hosted_result(call_id: str, output: Any) -> Any:
    hosted = {"toolCallId": call_id, "providerExecuted": True}
    return {"type": "tool-output-available", **hosted, "output": output}


def _shown_item(item: Any) -> Any:
    if isinstance(item, native.BinaryContent):
        return {"type": "file", "mediaType": item.media_type, "url": item.data_uri}
    return item.url if isinstance(item, native.FileUrl) else item
