"""A shell tool whose commands run in a guest that lasts as long as the run."""

import asyncio
import os
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel, Field, ValidationError
from temporalio.exceptions import ApplicationError

from stepwire import AgentRun, AgentSession, checked
from stepwire.wire.identity import root_session
from stepwire_temporal import Lease, Resource, Tool, ToolContext, current_run, tool
from stepwire_temporal.runs.activity import worker_runtime
from stepwire_temporal.sandbox.audit import auditing, principal_of
from stepwire_temporal.sandbox.host import Guest, GuestFailed, Host
from stepwire_temporal.sandbox.policy import MEGABYTE, Policy, load_policy

_LAST_GUEST = "sandbox.shell"
_KEPT_OUTPUT = 6000  # even as JSON escapes, this fits in one message
_LONGEST_COMMAND = 100_000
_GRACE_SECONDS = 5  # for the guest to end a slow command itself, and so keep its files
_IDLE_SECONDS = 3600
_REPLACED = "This is a new sandbox: the files of earlier commands are gone."


@checked
def shell_tool(policy: str | os.PathLike[str], *, name: str = "shell", **options: Any) -> Tool:
    """A tool that runs shell commands under a policy. `options` are those of `@tool`."""
    loaded = load_policy(policy)
    shells = _Shells(loaded, Path.cwd())
    resource: Resource[str] = Resource(name, acquire=shells.acquire, release=shells.release)

    async def shell(command: str, context: ToolContext) -> dict[str, Any]:
        try:
            return await shells.run(context.resource(resource), command)
        except GuestFailed as error:
            raise error.for_activity(final=True) from None

    shell.__doc__ = _describe(loaded)
    defaults: dict[str, Any] = {
        "timeout": timedelta(seconds=loaded.limits.seconds, minutes=1),
        "at_most_once": "retry" not in options,
    }
    return tool(shell, name=name, resources=[resource], **(defaults | options))


def _describe(policy: Policy) -> str:
    sentences = [
        "Run a command with /bin/sh in a sandbox that has no network.",
        f"It starts in a scratch folder, and may take {policy.limits.seconds:g} seconds.",
        "Files there last until you finish your reply. Processes and variables do not last.",
    ]
    if policy.files.read:
        sentences.append(f"You can read these in ./project: {', '.join(policy.files.read)}.")
    for name, credential in policy.credentials.items():
        sentences.append(
            f"To call {credential.destination}, use the base URL ${credential.url_variable}, "
            f"with the key ${name} in the {credential.header or 'Authorization'} header."
        )
    return " ".join(sentences)


class _Result(BaseModel, strict=True):
    exit_code: int = Field(ge=-255, le=255)
    output: str = Field(max_length=_KEPT_OUTPUT + 100)
    limit: Literal["seconds", "output_mb"] | None


@dataclass
class _Shell:
    """A run's shell on this worker."""

    id: str = ""
    guest: Guest | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    used_at: float = field(default_factory=time.monotonic)
    watcher: asyncio.Task[None] | None = None


class _Shells:
    def __init__(self, policy: Policy, project: Path) -> None:
        self._policy = policy
        self._project = project
        self._host: Host | None = None
        self._preparing = asyncio.Lock()
        self._shells: dict[str, _Shell] = {}

    async def acquire(self, lease: Lease) -> str:
        """The shell's name. Its guest starts later, on whichever worker gets a command."""
        return lease.key

    async def release(self, lease: Lease, handle: str | None) -> None:
        self._drop(lease.key)
        await worker_runtime().ledger.records.delete(lease.session, _LAST_GUEST, lease.key)

    async def run(self, key: str, command: str) -> dict[str, Any]:
        if "\0" in command or len(command.encode()) > _LONGEST_COMMAND:
            message = f"A command is up to {_LONGEST_COMMAND:,} bytes, and none of them NUL."
            raise ApplicationError(message, non_retryable=True)
        async with current_run() as run:
            shell = self._shell_of(key, run)
            async with shell.turn:
                try:
                    guest, is_replacement = await self._guest_of(key, shell, run)
                    result = await self._execute(guest, command, run)
                except BaseException:
                    if shell.guest:
                        shell.guest.close()
                    raise
                finally:
                    shell.used_at = time.monotonic()
        return result | ({"note": _REPLACED} if is_replacement else {})

    def _shell_of(self, key: str, run: AgentRun) -> _Shell:
        if key not in self._shells:
            if len(self._shells) >= (limit := self._policy.limits.guests):
                raise GuestFailed(f"All {limit} guests are in use (limits.guests).", final=False)
            shell = self._shells[key] = _Shell()
            shell.watcher = asyncio.create_task(self._wait_for_end(shell, run))
            shell.watcher.add_done_callback(lambda _: self._drop(key, shell))
        return self._shells[key]

    async def _guest_of(self, key: str, shell: _Shell, run: AgentRun) -> tuple[Guest, bool]:
        """The guest for a command, and whether it replaces the one that ran the run's last."""
        records, session = worker_runtime().ledger.records, root_session(run.session_name)
        last = await records.get(session, _LAST_GUEST, key)
        if shell.guest and shell.guest.alive and last and last.value == shell.id:
            return shell.guest, False
        if shell.guest:
            shell.guest.close()
        async with self._preparing:
            self._host = self._host or await asyncio.to_thread(
                Host, self._policy, self._project, sources=False
            )
        shell.id, shell.guest = uuid4().hex, await self._host.launch("shell")
        await records.put(session, _LAST_GUEST, key, shell.id)
        if self._shells.get(key) is not shell:
            raise GuestFailed("The run has ended.", final=True)
        return shell.guest, last is not None

    async def _execute(self, guest: Guest, command: str, run: AgentRun) -> dict[str, Any]:
        limits = self._policy.limits
        job = {"command": command, "seconds": limits.seconds, "kept": _KEPT_OUTPUT}
        async with auditing(run) as audit:
            with guest.working(principal_of(run), audit, "a command", _GRACE_SECONDS):
                guest.send(job | {"output": limits.output_mb * MEGABYTE})
                try:
                    result = _Result.model_validate(await guest.receive())
                except ValidationError:
                    raise guest.refusal("it is not a command's result") from None
                shown = result.model_dump(exclude={"limit"})
                if result.limit:
                    limit = f"limits.{result.limit} is {getattr(limits, result.limit):g}"
                    guest.record("going on", limit)
                    shown["error"] = f"The command was ended: {limit}."
                return shown

    async def _wait_for_end(self, shell: _Shell, served: AgentRun) -> None:
        """Return once the run is over or idle. Its release may reach some other worker."""
        async with AgentSession(served.session_name) as session:
            run = session.adopt_run(served.id, served.invocation_id)

            def is_over() -> bool:
                return not (record := run.session.run(run.id)) or record.end is not None

            while shell.turn.locked() or time.monotonic() < shell.used_at + _IDLE_SECONDS:
                if await run.until(is_over, within=60):
                    return

    def _drop(self, key: str, expected: _Shell | None = None) -> None:
        shell = self._shells.get(key)
        if shell and shell is (expected or shell):
            del self._shells[key]
            if shell.guest:
                shell.guest.close()
            if shell.watcher:
                shell.watcher.cancel()
