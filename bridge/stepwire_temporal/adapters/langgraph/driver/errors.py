"""Keeps the text of a graph's exceptions from its viewers, its models and its checkpoints."""

import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.tools import ToolException
from langgraph.errors import (
    EmptyInputError,
    GraphBubbleUp,
    GraphRecursionError,
    InvalidUpdateError,
    is_invalid_resume,
)
from langgraph.types import Command, Overwrite
from pydantic import ValidationError

from stepwire import InvalidInput, RemoteError, ToolError
from stepwire_temporal.adapters.langgraph.driver.protocol import Failure, Handled, plain

_TRANSIENT_STATUSES = (408, 409, 429)
_FINAL_ERRORS = (InvalidInput, ToolError, GraphRecursionError, InvalidUpdateError, EmptyInputError)
_TOO_MANY_STEPS = "The graph reached its recursion limit before it finished."
_TOOL_NODE_ERROR = re.compile(r"Error: (\w+)\(.*\)\n Please fix your mistakes\.", re.DOTALL)
_ARGUMENT_CHECKERS = {"langchain_core", "pydantic"}
_DISTINCT_LENGTH = 12
"""A shorter text may be in a message by chance."""


def failure_of(error: Exception, given: Any) -> Failure:
    """The event for an exception that ended a graph, whose input was `given`."""
    cause = _fault_in(given, error) or _first(error)
    status = getattr(cause, "status_code", None)
    is_refusal = (
        isinstance(status, int) and 400 <= status < 500 and status not in _TRANSIENT_STATUSES
    )
    is_marked = _is_application_error(cause) and getattr(cause, "non_retryable", False)
    return Failure(
        type="failure",
        shown=plain(_shown(cause)),
        error_type=RemoteError.of(cause).kind,
        traceback=plain(RemoteError.of(error).trace),
        final=is_refusal
        or is_marked
        or is_invalid_resume(cause)
        or isinstance(cause, _FINAL_ERRORS),
    )


@dataclass
class _Caught:
    error: BaseException
    call_id: str | None
    stand_in: str | None = None


class ErrorFilter(BaseCallbackHandler):
    """Rewrites the messages in which a graph quotes an exception that it has handled.

    `ToolNode` and LangChain's retry middleware write such messages. They are changed in place as
    their node returns, which is before LangGraph saves them or another node reads them.
    """

    run_inline = True
    raise_error = True

    def __init__(self, report: Callable[[Handled], None]) -> None:
        self._report = report
        self._caught: dict[int, _Caught] = {}
        self._lock = threading.RLock()

    def on_tool_error(self, error: BaseException, **details: Any) -> None:
        if not _is_about_arguments(error):
            self.on_chain_error(error, **details)

    def on_chain_error(self, error: BaseException, **details: Any) -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
        if is_failure and _shown(error) is None:
            with self._lock:
                caught = self._caught.setdefault(id(error), _Caught(error, None))
                caught.call_id = details.get("tool_call_id") or caught.call_id

    on_llm_error = on_retriever_error = on_chain_error

    def on_chain_end(self, outputs: Any, **_: Any) -> None:
        self._rewrite(outputs)

    def on_chat_model_start(self, serialized: Any, messages: Any, **_: Any) -> None:
        self._rewrite(messages)

    def for_storage(self, error: BaseException) -> BaseException:
        """What a checkpoint keeps of an exception that a node's error handler is to get."""
        if _shown(error) is not None:
            return error
        with self._lock:
            caught = self._caught.setdefault(id(error), _Caught(error, None))
            return RuntimeError(self._stand_in(caught))

    def forget(self) -> None:
        """Forget the exceptions of a super-step that is over."""
        with self._lock:
            self._caught.clear()

    def _rewrite(self, value: Any) -> None:
        with self._lock:
            for message in _written_messages(value):
                if isinstance(message.content, str):
                    text = self._without_errors(message, message.content)
                    if text != message.content:
                        message.content = text

    def _without_errors(self, message: BaseMessage, text: str) -> str:
        call_id = getattr(message, "tool_call_id", None)
        has_failed = getattr(message, "status", None) == "error"
        for caught in reversed(self._caught.values()):
            is_its_result = has_failed and call_id == caught.call_id
            # ToolNode rewords it as a mistake in the arguments, wherever it was raised.
            if is_its_result and isinstance(caught.error, ValidationError):
                return self._stand_in(caught)
            if caught.stand_in and caught.stand_in in text:
                continue
            for quote in (repr(caught.error), str(caught.error)):
                if quote and quote in text and (is_its_result or len(quote) >= _DISTINCT_LENGTH):
                    text = text.replace(quote, self._stand_in(caught))
                    break
        # No callback hears of an exception from a wrapper around a tool.
        match = has_failed and _TOOL_NODE_ERROR.fullmatch(text)
        if match and match[1] not in _shown_kinds():
            return self._log(RemoteError(match[1], text))
        return text

    def _stand_in(self, caught: _Caught) -> str:
        caught.stand_in = caught.stand_in or self._log(RemoteError.of(caught.error))
        return caught.stand_in

    def _log(self, error: RemoteError) -> str:
        kind, trace, reference = error.kind, plain(error.trace), error.reference
        self._report(Handled(type="handled", error_type=kind, traceback=trace, reference=reference))
        return error.text


def _fault_in(given: Any, error: Exception) -> InvalidInput | None:
    """The caller's mistake, if `error` is just what reading their messages raises."""
    messages = given.get("messages", []) if isinstance(given, dict) else []
    try:
        convert_to_messages(messages if isinstance(messages, list) else [messages])
    except Exception as fault:
        if str(fault) == str(error):
            return InvalidInput(f"The graph cannot read a message of its input: {fault}")
    return None


def _shown(error: BaseException) -> str | None:
    """The error's text, if it was raised to be shown or only tells a caller of their mistake."""
    if isinstance(error := _first(error), GraphRecursionError):
        return _TOO_MANY_STEPS
    if isinstance(error, ValidationError) and is_invalid_resume(error):
        problems = (" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        return f"The answer does not fit the interrupt's schema: {'; '.join(problems)}"
    if _is_application_error(error):
        return getattr(error, "message", None)
    return str(error) if isinstance(error, ToolException) else RemoteError.of(error).shown


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _shown_kinds() -> set[str]:
    """The names of the classes that are raised to be shown."""
    classes: list[type] = [ToolError, InvalidInput, ToolException, *_application_errors()]
    for each in classes:
        classes += each.__subclasses__()
    return {each.__name__ for each in classes}


def _application_errors() -> tuple[type, ...]:
    """Temporal's `ApplicationError`, if the graph has imported it. The driver does not."""
    module = sys.modules.get("temporalio.exceptions")
    return (module.ApplicationError,) if module else ()


def _is_application_error(error: BaseException) -> bool:
    return isinstance(error, _application_errors())


def _is_about_arguments(error: BaseException) -> bool:
    """Whether a tool's schema refused a call, so that the tool's own code never ran."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return isinstance(error, ValidationError) and packages <= _ARGUMENT_CHECKERS


def _written_messages(value: Any, depth: int = 5) -> Iterator[BaseMessage]:
    """The messages in a node's result or a prompt that code, and no model or user, has written."""
    match value:
        case ToolMessage():
            yield value
        case AIMessage() if not value.response_metadata:
            yield value
        case Command(update=inner) | Overwrite(value=inner):
            yield from _written_messages(inner, depth)
        case Mapping() | list() | tuple() if depth:
            for item in list(value.values() if isinstance(value, Mapping) else value):
                yield from _written_messages(item, depth - 1)
