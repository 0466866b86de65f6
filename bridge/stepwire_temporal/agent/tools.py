"""`@tool`: a typed Python function that a model can call."""

import asyncio
import contextlib
import contextvars
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import pydantic_core
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError
from stepwire.options import Duration, Name, checked
from stepwire_temporal.loop.resources import Resource
from stepwire_temporal.models.signature import ToolSignature
from stepwire_temporal.runs.payloads import check_retry

if TYPE_CHECKING:
    from stepwire.sessions.agent.abort import AbortSignal

P = ParamSpec("P")
R = TypeVar("R")

UNDELIVERABLE = "The tool ran, but its result cannot be delivered: "

_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@dataclass(frozen=True)
class ToolContext:
    """Who and what a tool is running for. A parameter of this type is filled in, not asked for."""

    session: str
    caller: str | None
    run_id: str
    idempotency_key: str
    """The same in every attempt at one call."""
    abort_signal: "AbortSignal"
    on_progress: Callable[[Any], object] = field(default=lambda value: None, repr=False)
    """Gets each progress value as JSON data, on the event loop where the context was made."""
    handles: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What `resource` gives, by each resource's name."""
    _loop: asyncio.AbstractEventLoop | None = field(
        default_factory=_running_loop, init=False, repr=False, compare=False
    )

    def resource(self, resource: Resource[R]) -> R:
        """The run's handle on one of the resources that the tool lists."""
        if resource.name not in self.handles:
            raise ConfigurationError(f"List {resource.name} in the tool's @tool(resources=...).")
        handle: R = self.handles[resource.name]
        return handle

    def progress(self, value: Any) -> None:
        """Show viewers a preliminary result. Never blocks, and works from any thread."""
        value = _jsonable(value)  # a copy, so the tool may go on changing its own
        if self._loop is None or self._loop is _running_loop():
            self.on_progress(value)
            return
        with contextlib.suppress(RuntimeError):  # a thread can outlive the loop
            self._loop.call_soon_threadsafe(self.on_progress, value)


class _Options(TypedDict, total=False):
    approval: bool
    browser: bool
    name: str | None
    timeout: timedelta | None
    retry: RetryPolicy | None
    at_most_once: bool | None
    task_queue: str | None
    resources: Sequence[Resource[Any]]
    background: bool


class Tool(Generic[P, R]):
    """A function with the schema and the policies of a tool. Calling it calls the function."""

    @partial(checked, label="tool")
    def __init__(
        self,
        function: Callable[P, R],
        *,
        approval: bool = False,
        browser: bool = False,
        name: str | None = None,
        timeout: Duration | None = None,
        retry: RetryPolicy | None = None,
        at_most_once: bool | None = None,
        task_queue: Name | None = None,
        resources: Sequence[Resource[Any]] = (),
        background: bool = False,
    ) -> None:
        if not inspect.isroutine(function):
            raise ConfigurationError(
                f"@tool takes a function, not {function!r}. Options go by keyword: @tool(name=...)."
            )
        update_wrapper(self, function, updated=())
        self.function: Callable[P, R] = function
        self.name: str = function.__name__ if name is None else name
        self.approval = approval
        self.browser = browser
        self.timeout = timeout
        self.retry = retry
        self.at_most_once = approval if at_most_once is None else at_most_once
        self.task_queue = task_queue
        self.resources = resources
        self.background = background
        try:
            self._check_options()
            self._signature = ToolSignature(function, injected=ToolContext)
        except ConfigurationError as problem:
            raise ConfigurationError(f"Tool {self.name!r}: {problem}") from None
        self.description = self._signature.description
        self.parameters = self._signature.schema

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def validate(self, arguments: Any) -> None:
        """Raise `ValueError`, with a message for the model, if the arguments do not fit."""
        self._signature.bind(arguments, None)

    def normalize(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments, written as the function will get them, for a person to approve."""
        return self._signature.normalize(arguments)

    async def invoke(self, arguments: Any, context: ToolContext) -> Any:
        """Run the tool on a model's arguments, and give its result as JSON data.

        A sync tool gets a thread of its own. Cancelling returns at once and leaves that thread to
        finish, so a long one should watch `context.abort_signal`.
        """
        if self.browser:
            raise ConfigurationError(f"Tool {self.name!r} runs in the browser, not on a worker.")
        bound = self._signature.bind(arguments, context)

        def call() -> Any:
            return self.function(*bound.args, **bound.kwargs)

        if inspect.iscoroutinefunction(self.function):
            result = call()
        else:
            result = await _in_own_thread(call, f"tool-{self.name}")
        if inspect.isawaitable(result):  # also an async function behind a sync decorator
            result = await _awaited(result)
        try:
            return _jsonable(result)
        except Exception as error:
            problem = f"{UNDELIVERABLE}it has no JSON form ({type(error).__name__})."
            raise ApplicationError(problem, non_retryable=True) from error

    def _check_options(self) -> None:
        if not _PORTABLE_NAME.fullmatch(self.name):
            raise ConfigurationError(
                "providers take names of up to 64 ASCII letters, digits, '_' and '-' that start "
                "with a letter or '_'. Give one with @tool(name=...)."
            )
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigurationError("return one result, and use ToolContext.progress, not yield.")
        if self.retry is not None:
            check_retry("retry", self.retry)
        if self.browser and (self.resources or self.background):
            raise ConfigurationError(
                "a browser tool has no resources, and no background to run in."
            )
        if self.at_most_once and self.retry is not None and self.retry.maximum_attempts != 1:
            raise ConfigurationError(
                "it runs at most once (the default with approval), so it cannot be retried. "
                "Drop retry, or pass at_most_once=False."
            )


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Make a tool of a function, sync or async. Its type hints and docstring are the schema.

    Args:
        approval: A person must approve each call.
        browser: The client runs the call and sends the result. The function's body never runs.
        name: What the model calls it, if not by the function's name.
        timeout: The longest that one attempt may take.
        retry: How failed attempts are repeated.
        at_most_once: Make a single attempt, whatever happens. The default follows `approval`.
        task_queue: Run it on the workers of another task queue.
        resources: Acquired before the run's first call, and released when the run ends.
        background: Run it as a child, and let the model carry on until its result arrives.
    """
    if function is None:
        return lambda function: Tool(function, **options)
    return Tool(function, **options)


async def _awaited(result: Awaitable[R]) -> R:
    try:
        return await result
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"The tool raised {error!r}") from None


async def _in_own_thread(call: Callable[[], R], name: str) -> R:
    """A pool would let blocked tools starve the rest, and would hold up the process's exit."""
    outcome: Future[R] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(call())
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:
            # On the event loop these would hang the caller, or stop the whole worker.
            outcome.set_exception(RuntimeError(f"The tool raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name=name, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _jsonable(value: Any) -> Any:
    """Data that any JSON library can carry. An odd value is no error: the tool's work is done."""
    data = pydantic_core.to_jsonable_python(value, bytes_mode="base64", fallback=str)
    text = json.dumps(data, ensure_ascii=False)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(text, parse_int=_portable_integer, parse_constant=lambda not_finite: None)


def _portable_integer(digits: str) -> int | str:
    number = int(digits)
    return number if -(2**63) <= number < 2**64 else digits
