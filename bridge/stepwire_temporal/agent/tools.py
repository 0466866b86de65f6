"""`Tool` and `Toolset`, and `@tool`, which makes a tool of a typed Python function."""

import asyncio
import contextlib
import inspect
import re
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import partial, update_wrapper
from typing import (
    Annotated,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
    runtime_checkable,
)

from pydantic import Field
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError, InvalidInput
from stepwire.options import Name, checked, checked_call
from stepwire.sessions.agent.step import AbortSignal
from stepwire.wire.message import json_text
from stepwire.wire.values import MAX_INLINE_BYTES, file_for
from stepwire_temporal.agent.arguments import Signature
from stepwire_temporal.loop.adapter import ToolPolicy
from stepwire_temporal.loop.resources import Resource
from stepwire_temporal.loop.results import jsonable
from stepwire_temporal.loop.tool_step import check_approval
from stepwire_temporal.models import ToolSpec
from stepwire_temporal.runs.callers import RunContext
from stepwire_temporal.runs.functions import call_function

P = ParamSpec("P")
R = TypeVar("R")

_PORTABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_PartName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$", description="up to 64 letters, digits, _ and -")
]
_OWN_PARTS = (
    "child",
    "compaction",
    "correction",
    "left-out",
    "missing-tools",
    "output",
    "question",
    "run",
    "stop",
)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@dataclass(frozen=True)
class ToolContext(RunContext):
    """A tool call's `RunContext`, and its means to report. Give a tool a parameter of this type.

    That parameter is filled in, and the model does not see it.
    """

    idempotency_key: str
    """The same in every attempt at one call."""
    abort_signal: AbortSignal
    """Fires on a Stop. A sync tool has to check it, since its thread cannot be cancelled."""
    on_progress: Callable[[Any], object] = field(default=lambda value: None, repr=False)
    """Gets each progress value as JSON data, on the event loop where the context was made."""
    handles: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What `resource` gives, by each resource's name."""
    _: KW_ONLY
    on_part: Callable[[Any], object] = field(default=lambda chunk: None, repr=False)
    """Like `on_progress`, for the UI chunk of each source and each data part."""
    approved: bool = False
    """Whether a person has approved the call."""
    approved_by: str | None = None
    """The id of the caller who approved the call."""
    approvals: Sequence[str] = ()
    """The ids of all who have approved it, one for each time that it asked."""
    answers: Sequence[Any] = field(default=(), repr=False)
    """Each `answer`, oldest first."""
    answered: bool = False
    """Whether a client has sent `answer`, after the tool returned `WaitFor("client")`."""
    answer: Any = field(default=None, repr=False)
    """What the client answered last."""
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
        self._report(self.on_progress, jsonable(value))  # a copy: the tool may change its own

    @checked_call
    def source(
        self,
        url: Name | None = None,
        *,
        title: str | None = None,
        id: Name | None = None,
        media_type: Name = "text/plain",
    ) -> None:
        """Cite a page by its `url`, or a document by its `title`. Only viewers get this.

        Args:
            id: A reply shows one source for each id. The default is the URL, or else the title.
            media_type: That of a document.
        """
        if not (url or title):
            raise InvalidInput("A source needs a url or a title.")
        own = {"url": url} if url else {"mediaType": media_type}
        kind = "source-url" if url else "source-document"
        self._add_part({"type": kind, "sourceId": id or url or title, "title": title, **own})

    @checked_call
    def data(
        self, name: _PartName, value: Any, *, id: Name | None = None, transient: bool = False
    ) -> None:
        """Add a part of the type `data-<name>` to the reply. Only viewers get this.

        Args:
            id: A later part with the same name and id replaces this one.
            transient: Send it only to those who are watching now, and do not keep it.
        """
        if name in _OWN_PARTS:
            raise InvalidInput(f"The part data-{name} is stepwire's own. Choose another name.")
        self._add_part(
            {"type": f"data-{name}", "data": value, "id": id, "transient": transient or None}
        )

    def _add_part(self, chunk: dict[str, Any]) -> None:
        chunk = jsonable(chunk)
        if file_for(chunk, json_text(chunk)):  # checked here, where the tool can be told
            raise InvalidInput(
                f"A source or a data part holds at most {MAX_INLINE_BYTES:,} bytes of JSON, "
                "nested less than 60 deep."
            )
        self._report(self.on_part, chunk)

    def _report(self, listener: Callable[[Any], object], value: Any) -> None:
        if self._loop is None or self._loop is _running_loop():
            listener(value)
            return
        with contextlib.suppress(RuntimeError):  # a thread can outlive the loop
            self._loop.call_soon_threadsafe(listener, value)


@runtime_checkable
class Tool(ToolSpec, Protocol):
    """Something that a model can call. Subclass it for a tool that is not a Python function.

    Give it a `name`, a `description`, and the JSON schema of its arguments as `parameters`.
    """

    policy: ToolPolicy = ToolPolicy()
    """How its calls are run: the options of `@tool`."""

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Raise `ValueError`, with a message for the model, if the arguments do not fit.

        It may return them as `invoke` will read them. If the call needs approval, those are what
        a person sees and what `invoke` gets.
        """
        return None

    @abstractmethod
    async def invoke(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        """Run one call. Returns its result, or a `WaitFor`."""


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that are listed for each run, such as by the caller or from a server."""

    async def tools(self, context: RunContext) -> Sequence[Tool]:
        """The run's tools. Asked for in each model call, and in each call of one of them."""


def check_name(name: object) -> None:
    if not (isinstance(name, str) and _PORTABLE_NAME.fullmatch(name)):
        raise ConfigurationError(
            f"Tool {name!r}: providers take names of up to 64 ASCII letters, digits, '_' and '-' "
            "that start with a letter or '_'. A function can get one with @tool(name=...)."
        )


class _Options(TypedDict, total=False):
    approval: bool | Callable[..., bool | Awaitable[bool]]
    approver: str | None
    browser: bool
    name: str | None
    timeout: timedelta | None
    retry: RetryPolicy | None
    at_most_once: bool | None
    task_queue: str | None
    resources: Sequence[Resource[Any]]
    background: bool
    sequential: bool


class FunctionTool(Tool, Generic[P, R]):
    """A function with the schema and the policy of a tool. Calling it calls the function."""

    @partial(checked, label="tool")
    def __init__(self, function: Callable[P, R], *, name: str | None = None, **policy: Any) -> None:
        if not inspect.isroutine(function):
            raise ConfigurationError(
                f"@tool takes a function, not {function!r}. Options go by keyword: @tool(name=...)."
            )
        update_wrapper(self, function, updated=())
        self.function: Callable[P, R] = function
        self.name = function.__name__ if name is None else name
        try:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise ConfigurationError(
                    "return one result, and use ToolContext.progress, not yield."
                )
            self.policy = ToolPolicy(**policy)
            self._signature = Signature(function, ToolContext)
            if callable(approval := self.policy.approval):
                check_approval(approval, self._signature.schema["properties"])
        except ConfigurationError as problem:
            reason = str(problem).removeprefix("ToolPolicy: ")
            raise ConfigurationError(f"Tool {self.name!r}: {reason}") from None
        check_name(self.name)
        self.description = self._signature.description
        self.parameters = self._signature.schema
        self.takes_context = self._signature.takes_context

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if the tool has taken its function's place in a module, as a decorator's does."""
        module = sys.modules.get(self.function.__module__)
        if getattr(module, self.function.__qualname__, None) is self:
            return str(self.function.__qualname__)
        return partial(FunctionTool, name=self.name, **vars(self.policy)), (self.function,)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        self._signature.bind(arguments, None)
        return self._signature.normalize(arguments) if self.policy.approval else None

    def read(self, arguments: dict[str, Any]) -> Mapping[str, Any]:
        """A model's arguments as the function gets them: converted, and with their defaults."""
        return self._signature.bind(arguments, None).arguments

    async def invoke(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        """Call the function with a model's arguments.

        A sync tool gets a thread of its own. Cancelling returns at once and leaves that thread to
        finish, so a long one should watch `context.abort_signal`.
        """
        if self.policy.browser:
            raise ConfigurationError(f"Tool {self.name!r} runs in the browser, not on a worker.")
        bound = self._signature.bind(arguments, context)
        return await call_function(self.function, *bound.args, **bound.kwargs)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Make a tool of a function, sync or async. Its type hints and docstring are the schema.

    Keyword Args:
        approval: A person must approve each call, or those for which this function returns true.
            It gets the `RunContext`, and then whichever of the call's arguments it names.
        approver: The role that this person needs. Such a call outlasts later messages.
        browser: The client runs the call and sends the result. The function's body never runs.
        name: What the model calls it, if not by the function's name.
        timeout: The longest that one attempt may take.
        retry: How failed attempts are repeated.
        at_most_once: Never run a call again, whatever happens. The default follows `approval`.
        task_queue: Run it on the workers of another task queue.
        resources: Acquired before the run's first call, and released when the run ends.
        background: Run it as a child, and let the model carry on until its result arrives.
        sequential: Run each call alone, after the reply's earlier calls and before its later ones.
    """
    if function is None:
        return lambda function: FunctionTool(function, **options)
    return FunctionTool(function, **options)
