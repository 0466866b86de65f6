"""A guest process as its host holds it, and the host that launches guests."""

import asyncio
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from stepwire import RemoteError, StepwireError
from stepwire.failures import secrets_in
from stepwire_temporal.sandbox.audit import (
    Audit,
    Decision,
    Denied,
    Identity,
    Principal,
    decide,
    new_placeholder,
    require_token,
)
from stepwire_temporal.sandbox.jail import ENVIRONMENT, Jail, JailedProcess, excess
from stepwire_temporal.sandbox.policy import MEGABYTE, Policy
from stepwire_temporal.sandbox.proxy import PORT, Grant, Proxy
from stepwire_temporal.sandbox.snapshot import Snapshot

MAX_DENIALS = 100

_START_SECONDS = 120
_WATCH_SECONDS = 0.2
_THREADS_PER_PROCESS = 16
_EXIT_SECONDS = 1


class GuestFailed(StepwireError):
    """The guest is gone. `final` is whether it broke a rule, which a retry would do again.

    `is_private` is whether the message quotes an exception or the output of a process.
    """

    def __init__(self, message: str, *, final: bool, is_private: bool = False) -> None:
        super().__init__(message)
        self.final = final
        self.is_private = is_private

    def for_activity(self, *, final: bool) -> RemoteError:
        """The error for an activity to raise. Viewers read our own messages, and no other."""
        shown = None if self.is_private else str(self)
        return RemoteError("Sandbox", str(self), shown=shown, final=final)


class Guest:
    """One guest. Until it is `working`, it has no identity, and is denied whatever it asks."""

    def __init__(
        self,
        jail: Jail,
        module: str,
        policy: Policy,
        grants: Mapping[str, Grant],
        transport: httpx.AsyncBaseTransport,
    ) -> None:
        self.identity: Identity | None = None
        self.grants = grants
        self._policy = policy
        self._limits = policy.limits
        self._proxy = Proxy(self, transport)
        self._audit: Audit | None = None
        self._unshown: list[Decision] = []
        self._output = self._denials = 0
        self._failure: GuestFailed | None = None
        self._cleanup = ExitStack()
        self._process = JailedProcess(jail, module, self.count_output)
        self.exited = self._process.exited

    @property
    def alive(self) -> bool:
        return self._failure is None and not self.exited.done()

    async def start(self, settings: Mapping[str, Any]) -> None:
        """Return once the guest is ready for work."""
        try:
            with self._deadline(_START_SECONDS, f"did not start in {_START_SECONDS} seconds"):
                await self._connect(settings)
                if (problem := (await self._read()).get("body")) is not None:
                    message = f"In the sandbox: {str(problem)[:2000]}"
                    raise GuestFailed(message, final=True, is_private=True)
        except BaseException:
            self.close()
            self._process.socket.close()
            raise

    @contextmanager
    def working(
        self, principal: Principal, audit: Audit, action: str, grace: float = 0
    ) -> Iterator[None]:
        """Give the guest an identity, for the block and for no longer than its time limit."""
        seconds = self._limits.seconds
        self.identity = Identity(principal, time.monotonic() + seconds + grace)
        self._audit, self._output, self._denials = audit, 0, 0
        while self._unshown:
            audit(self._unshown.pop(0))
        self.record(f"{action} for {principal.caller or 'an unnamed caller'}")
        try:
            with self._deadline(seconds + grace, f"ran for over {seconds:g} s (limits.seconds)"):
                yield
        finally:
            self.identity.revoke()
            self._proxy.disconnect()
            self._audit = None

    def send(self, body: Any) -> None:
        if not self._writer.is_closing():  # otherwise the next `receive` says why
            self._writer.write(_line(self.identity.token if self.identity else None, body))

    async def receive(self) -> Any:
        """The guest's next callback, as plain data, once its identity has been checked."""
        message = await self._read()
        try:
            require_token(self.identity, message.get("identity"))
        except Denied as denial:
            raise self.refusal(str(denial)) from None
        return message.get("body")

    def refusal(self, denial: str) -> GuestFailed:
        """Deny a callback. Our own code in the guest sends no such thing, so the guest ends."""
        self.record("a callback", denial)
        return self._fail(f"The sandbox denied a callback: {denial}.")

    def record(self, action: str, denial: str | None = None) -> None:
        if self._denials >= MAX_DENIALS:
            return
        decision = decide(self.identity.principal if self.identity else None, action, denial)
        (self._audit or self._unshown.append)(decision)
        self._denials += bool(denial)
        if self._denials == MAX_DENIALS:
            self._fail(f"The sandbox ended the guest, which was denied {MAX_DENIALS} times.")

    def count_output(self, size: int) -> None:
        self._output += size
        if self._output > self._limits.output_mb * MEGABYTE:
            self._exceed_output()

    def close(self) -> None:
        self._fail("The guest was closed.", final=False)

    async def _connect(self, settings: Mapping[str, Any]) -> None:
        link, limits, listener = self._process.socket, self._limits, None
        confinement = {
            "port": PORT,
            "memory": limits.memory_mb * MEGABYTE,
            "threads": max(limits.processes * _THREADS_PER_PROCESS, 256),
            "environment": self._environment(),
        }
        with suppress(ConnectionError):
            greeting = _line(None, {**settings, **confinement})
            await asyncio.get_running_loop().sock_sendall(link, greeting)
            listener = await self._process.receive_listener()
        if listener is None:
            await asyncio.wait([self.exited], timeout=_EXIT_SECONDS)
            cause = " ".join(self._process.last_output.split()) or "bubblewrap gave no reason"
            message = f"The sandbox cannot start, and runs nothing unconfined: {cause}"
            raise self._fail(message, is_private=True)
        server = await asyncio.start_server(self._proxy.accept, sock=listener)
        self._cleanup.callback(server.close)
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=link.dup(), limit=limits.output_mb * MEGABYTE
        )
        link.close()
        self._cleanup.callback(self._writer.transport.abort)
        self._cleanup.callback(asyncio.create_task(self._watch_usage()).cancel)

    def _environment(self) -> dict[str, str]:
        environment = ENVIRONMENT | self._policy.environment
        for name, grant in self.grants.items():
            environment |= {name: grant.placeholder, grant.credential.url_variable: grant.base_url}
        return environment

    async def _read(self) -> dict[str, Any]:
        line = b""
        try:
            line = await self._reader.readuntil()
        except asyncio.LimitOverrunError:
            self._exceed_output()
        except (asyncio.IncompleteReadError, ConnectionError):
            if self._failure is None:
                await asyncio.wait([self.exited], timeout=_EXIT_SECONDS)
            status = f" with status {self.exited.result()}" if self.exited.done() else ""
            self._fail(f"The guest exited{status}.", final=False)
        self.count_output(len(line))
        if self._failure:
            raise self._failure
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise self.refusal("it is not a JSON object")

    async def _watch_usage(self) -> None:
        assert self._process.pid is not None
        while not self.exited.done():
            try:
                problem = excess(self._process.pid, self._limits)
            except OSError:  # it is exiting, or has hidden itself
                await asyncio.wait([self.exited], timeout=_EXIT_SECONDS)
                problem = None if self.exited.done() else "could not be measured"
            if problem:
                self._exceed(problem)
            await asyncio.sleep(_WATCH_SECONDS)

    @contextmanager
    def _deadline(self, seconds: float, problem: str) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(seconds, self._exceed, problem)
        try:
            yield
        finally:
            timer.cancel()

    def _exceed_output(self) -> None:
        self._exceed(f"sent more than {self._limits.output_mb} MB (limits.output_mb)")

    def _exceed(self, problem: str) -> None:
        if self._failure is None:
            self.record("going on", f"the guest {problem}")
            self._fail(f"The sandbox ended the guest, which {problem}.")

    def _fail(self, message: str, *, final: bool = True, is_private: bool = False) -> GuestFailed:
        """End the guest. The first cause stands."""
        self._failure = self._failure or GuestFailed(message, final=final, is_private=is_private)
        if self.identity:
            self.identity.revoke()
        self._process.kill()
        self._proxy.disconnect()
        self._cleanup.close()
        return self._failure


def _line(identity: str | None, body: Any) -> bytes:
    return json.dumps({"identity": identity, "body": body}).encode() + b"\n"


class Host:
    """What the guests of one policy share. Making one copies the project's files, so it blocks."""

    def __init__(self, policy: Policy, project: Path, *, sources: bool) -> None:
        self._policy = policy
        self._project = project
        self._secrets = policy.read_secrets()
        withheld = {*self._secrets.values(), *secrets_in(os.environ)}
        snapshot = Snapshot(project, policy.files.read, sources=sources, secrets=withheld)
        self._jail = Jail(snapshot, policy.limits)
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))

    async def launch(self, program: str, **settings: Any) -> Guest:
        """A new guest that runs a module of `inside`, with placeholders of its own."""
        grants = {
            name: Grant(name, credential, self._secrets[name], new_placeholder())
            for name, credential in self._policy.credentials.items()
        }
        module = f"{__package__}.inside.{program}"
        guest = Guest(self._jail, module, self._policy, grants, self._transport)
        await guest.start({"project": str(self._project), **settings})
        return guest
