"""A fork server: a process that does the slow imports once, so that its children start at once.

Unlike that of `multiprocessing`, one server can serve several processes, such as xdist's workers.
A child and all that it started die when its client does.
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

_OUR_MODULES = ("stepwire_temporal.cli.operations", "stepwire_temporal.testing.stack")
# Slow to import, for those who have them.
_LIBRARIES = (
    "alembic.command",
    "ably",
    "anthropic",
    "httpcore",
    "httpx_aiohttp.httpx2",
    "langgraph.graph",
    "langchain.agents",
    "langchain_openai",
    "pydantic_ai",
    "pytest",
)
_address: str | None = None


class Job(NamedTuple):
    """What a child runs: a `module:function`, in the surroundings of a new program."""

    function: str
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path
    path: Sequence[str]


def fork_server(shared: str | None = None) -> str:
    """The address of this process's server: the `shared` one, or else one that is started now."""
    global _address
    _address = shared or _address or _start_server()
    return _address


class ForkedChild:
    """A child that runs `job`, with three file descriptors as its standard streams."""

    def __init__(self, job: Job, streams: Sequence[int]) -> None:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(fork_server())
            socket.send_fds(server, [b"."], streams)
            self._server = Connection(server.detach())
        self._server.send(tuple(job))
        self.pid: int = self._server.recv()
        self._status: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self._status is None and self._server.poll(timeout):
            with self._server:
                self._status = self._server.recv()
        return self._status

    def close(self) -> None:
        if self.poll() is None:
            with suppress(OSError):  # it has just ended
                self._server.send("kill")
            self.poll(None)


class ForkedCommand(ForkedChild):
    """A child that runs `stepwire ARGUMENTS`."""

    def __init__(
        self, arguments: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path
    ) -> None:
        job = Job("stepwire_temporal.cli:main", ["stepwire", *arguments], dict(env), cwd, sys.path)
        with log.open("ab") as output, Path(os.devnull).open() as nothing:
            super().__init__(job, [nothing.fileno(), output.fileno(), output.fileno()])


def _start_server() -> str:
    address = f"{tempfile.mkdtemp(prefix='stepwire-')}/forks"  # only its owner may enter
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return address


def _serve(listener: socket.socket) -> None:
    """Fork a child for each connection, until standard input ends."""
    children: dict[Connection, BaseProcess] = {}
    owner = sys.stdin.fileno()
    try:
        if owner not in wait([owner, listener]):
            _preload()
        # A child's own forks keep its sentinel open, hence the timeout.
        while owner not in (
            ready := wait([owner, listener, *children, *(c.sentinel for c in children.values())], 1)
        ):
            for client, child in list(children.items()):
                if client in ready or child.sentinel in ready or not child.is_alive():
                    _end(client, children.pop(client), kill=client in ready)
            if listener in ready:
                with suppress(OSError, EOFError):  # the client is gone
                    _accept(listener, children)
    finally:
        for client, child in children.items():
            _end(client, child, kill=True)
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)


def _preload() -> None:
    from stepwire.channel.link import tls_context
    from stepwire_temporal.models.catalog import load_table
    from stepwire_temporal.models.litellm import preload

    gc.disable()
    preload()
    load_table()
    tls_context()
    for module in _OUR_MODULES:
        importlib.import_module(module)
    for module in _LIBRARIES:
        with suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()  # or each child would copy these pages at its first collection
    gc.enable()


def _accept(listener: socket.socket, children: dict[Connection, BaseProcess]) -> None:
    with listener.accept()[0] as peer:
        streams = socket.recv_fds(peer, 1, 3)[1]
        client = Connection(peer.detach())
    try:
        arguments = (Job(*client.recv()), streams, [listener, client, *children])
        children[client] = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        children[client].start()
        client.send(children[client].pid)
    finally:
        for stream in streams:
            os.close(stream)


def _end(client: Connection, child: BaseProcess, *, kill: bool) -> None:
    assert child.pid is not None
    if kill:
        child.kill()
    child.join()
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    with client, suppress(OSError):
        client.send(child.exitcode)
    child.close()


def _run(job: Job, streams: list[int], inherited: list[socket.socket | Connection]) -> None:
    os.setsid()
    for each in inherited:
        each.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (
        os.fdopen(number, "w", buffering=1, errors="backslashreplace", closefd=False)
        for number in (1, 2)
    )
    os.chdir(job.cwd)
    os.environ.clear()
    os.environ.update(job.env)
    sys.argv, sys.path = list(job.argv), list(job.path)
    pkgutil.resolve_name(job.function)()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # taking the imports apart would keep the owner waiting
