"""A guest's unix socket to its host. Each message is one line of JSON."""

import json
import os
import resource
import socket
import sys
from typing import Any


class HostSocket:
    """The guest's end. Making it completes the confinement, so do that before the user's code."""

    def __init__(self) -> None:
        if (os.getppid(), os.getpid()) != (1, 2):
            sys.exit("This runs only inside a guest.")
        self._socket = socket.socket(fileno=int(sys.argv.pop()))
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        self._identity: str | None = None
        self.settings = self.receive()
        # Stock clients speak TCP. The host serves this port itself, so nothing is copied twice.
        with socket.create_server(("127.0.0.1", self.settings["port"])) as listener:
            socket.send_fds(self._socket, [b"\n"], [listener.fileno()])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _lower(resource.RLIMIT_DATA, self.settings["memory"])
        _lower(resource.RLIMIT_NPROC, self.settings["threads"])
        os.environ.clear()
        os.environ.update(self.settings["environment"])

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, body: Any) -> None:
        message = {"identity": self._identity, "body": body}
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._lines.readline()):
            os._exit(0)
        message = json.loads(line)
        self._identity = message["identity"]
        return message["body"]


def _lower(kind: int, limit: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
    resource.setrlimit(kind, (limit, limit))
