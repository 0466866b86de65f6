"""`MCP`, which lists a server's tools for each run under the user's policy."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

from pydantic import Field, GetPydanticSchema
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, ToolError
from stepwire.options import Count, Duration, Name, checked
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.toolsets import MissingTools, RemoteToolset, portable_names
from stepwire_temporal.loop.adapter import ToolPolicy
from stepwire_temporal.mcp.connections import Unavailable, connection_to
from stepwire_temporal.mcp.session import Server
from stepwire_temporal.mcp.tool import MCPTool
from stepwire_temporal.runs.callers import RunContext
from stepwire_temporal.runs.functions import call_function

log = logging.getLogger(__name__)

_MAX_SESSIONS = 100
_MAX_PROCESSES = 16

_Values = Mapping[str, str]
_ValuesOfRun = Callable[[RunContext], _Values | Awaitable[_Values]]
_Names = Annotated[
    Sequence[str] | set[str] | frozenset[str], Field(description="a list of tools' names")
]
_Prefix = Annotated[
    str,
    Field(
        pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,31}$",
        description="a word of up to 32 ASCII letters, digits, _ and -",
    ),
]
_Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$", description="an http(s) URL")]
_Path = Annotated[
    str | os.PathLike[str], GetPydanticSchema(lambda _, schema_of: schema_of(str | os.PathLike))
]


@checked
@dataclass(eq=False, repr=False)
class MCP(RemoteToolset):
    """The tools of one MCP server. List it in an `Agent`'s `tools`.

    Options that name tools take the names that the server gives them.

    Args:
        url: The server's address, for streamable HTTP.
        command: In place of `url`: a program and its arguments, to talk to over stdio.
        name: Goes in front of each tool's name, and names the server in errors.
        headers: Sent with each request. A function of the run gives each caller their own.
        env: The program's environment, beside a few basics. It may be a function too.
        cwd: Where the program runs.
        only: The tools that the model gets. By default it gets all.
        approval: The tools that a person must approve: all, or some, or the calls for which a
            function of the run, the tool's name and its arguments returns true.
        approver: The role that this person needs.
        safe_to_repeat: The tools that may be tried again: all, or some. The rest run at most once.
        required: Fail the run if the tools cannot be listed, in place of going on without them.
        timeout: For one attempt at a call.
        connect_timeout: For starting or reaching the server, and listing its tools.
        max_connections: How many a worker keeps to the server, one for each set of credentials.
    """

    url: _Url | None = None
    _: KW_ONLY
    command: Sequence[_Path] | None = None
    name: _Prefix | None = None
    headers: _Values | _ValuesOfRun = field(default_factory=dict)
    env: _Values | _ValuesOfRun = field(default_factory=dict)
    cwd: _Path | None = None
    only: _Names | None = None
    approval: bool | _Names | Callable[[RunContext, str, dict[str, Any]], Any] = False
    approver: Name | None = None
    safe_to_repeat: bool | _Names = False
    required: bool = False
    timeout: Duration | None = None
    connect_timeout: Duration = timedelta(seconds=30)
    max_connections: Count | None = None

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.command):
            raise ConfigurationError("MCP takes either a url or a command.")
        if (self.env or self.cwd) if self.url else self.headers:
            raise ConfigurationError("MCP: headers go with a url, and env and cwd with a command.")
        self._server = Server(
            self.url,
            tuple(os.fspath(each) for each in self.command or ()),
            os.fspath(self.cwd) if self.cwd else None,
            self.name,
            self.connect_timeout.total_seconds(),
            self.max_connections or (_MAX_SESSIONS if self.url else _MAX_PROCESSES),
        )
        self.prefix = self.name or f"mcp{self._server.digest}"
        self.is_prefixed = bool(self.name)
        self._reported: set[str] = set()

    def __repr__(self) -> str:
        return f"MCP({self._server.label}, {self._server.digest})"  # the rest may hold keys

    async def tools(self, context: RunContext) -> Sequence[Tool]:
        try:
            credentials = await self._credentials(context)
            async with connection_to(self._server, credentials) as connection:
                listed = await connection.tools()
        except (Unavailable, ToolError) as error:
            if self.required:
                final = isinstance(error, ToolError)
                raise ApplicationError(str(error), type="MCPError", non_retryable=final) from None
            return [MissingTools(f"{self.name or 'mcp'}_unavailable", str(error))]
        self._report_unknown_names(listed)
        chosen = [name for name in listed if self.only is None or self._is_in(self.only, name)]
        return [
            MCPTool(shown, listed[name], self._policy(name), self._server, credentials)
            for name, shown in portable_names(chosen, self.name).items()
        ]

    async def _credentials(self, context: RunContext) -> _Values:
        option = "headers" if self.url else "env"
        given = getattr(self, option)
        values = await call_function(given, context) if callable(given) else given
        if not isinstance(values, Mapping) or not all(
            isinstance(text, str) for item in values.items() for text in item
        ):
            raise ConfigurationError(f"MCP: the {option} function must return a dict of texts.")
        # A key that was read from a file ends with a line break, which no header may have.
        return {key: value.strip() if self.url else value for key, value in values.items()}

    def _policy(self, name: str) -> ToolPolicy:
        approval: Any = self.approval or bool(self.approver)
        if callable(approval):
            approval = partial(_ask, approval, name)
        else:
            approval = self._is_in(approval, name)
        return ToolPolicy(
            approval=approval,
            approver=self.approver if approval else None,
            at_most_once=not self._is_in(self.safe_to_repeat, name),
            timeout=self.timeout,
        )

    def _is_in(self, choice: bool | _Names, name: str) -> bool:
        """The name that the model sees counts too, since it is the one in the conversation."""
        if isinstance(choice, bool):
            return choice
        return name in choice or portable_names([name], self.name)[name] in choice

    def _report_unknown_names(self, listed: Mapping[str, object]) -> None:
        """It is no error, since a server may list other tools for another caller."""
        for choice in (self.only, self.approval, self.safe_to_repeat):
            for name in choice if isinstance(choice, Sequence | set | frozenset) else ():
                if name in listed or name in self._reported:
                    continue
                self._reported.add(name)
                if name not in portable_names(listed, self.name).values():
                    log.warning("The MCP server %s has no tool %r.", self._server.label, name)


async def _ask(decide: Callable[..., Any], name: str, run: RunContext, /, **arguments: Any) -> Any:
    return await call_function(decide, run, name, arguments)
