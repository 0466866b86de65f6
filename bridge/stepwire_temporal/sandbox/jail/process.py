"""A confined process, and the host's end of its socket."""

import asyncio
import logging
import os
import socket
import struct
from collections.abc import Callable

from stepwire_temporal.sandbox.jail.bubblewrap import Jail

log = logging.getLogger(__name__)

_READ_SIZE = 65_536
_KEPT_OUTPUT = 2000


class JailedProcess:
    """What it prints goes to the log, and `on_output` hears how much that was."""

    def __init__(self, jail: Jail, module: str, on_output: Callable[[int], None]) -> None:
        self.last_output = ""
        self.pid: int | None = None
        """That of our Python in the guest, as the host knows it."""
        self._jail = jail  # its snapshot lasts only as long as it does
        self._on_output = on_output
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self.socket, theirs = socket.socketpair()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        self.socket.setblocking(False)
        self._output, printing = os.pipe()
        try:
            self._process = jail.start(module, theirs.fileno(), printing)
        except BaseException:
            self.socket.close()
            os.close(self._output)
            raise
        finally:
            theirs.close()
            os.close(printing)
        self._loop.add_reader(self._output, self._read_output)

    async def receive_listener(self) -> socket.socket | None:
        """The guest's port, which it hands over before any code of the user's runs."""
        readable = asyncio.Event()
        self._loop.add_reader(self.socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self.socket.fileno())
        data, attached, *_ = self.socket.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)
        if not data:
            return None
        first = {kind: struct.unpack_from("i", content)[0] for _, kind, content in attached}
        self.pid = first[socket.SCM_CREDENTIALS]
        return socket.socket(fileno=first[socket.SCM_RIGHTS])

    def kill(self) -> None:
        """The kernel then ends every process in the guest's namespace."""
        self._process.kill()

    def _read_output(self) -> None:
        if data := os.read(self._output, _READ_SIZE):
            text = data.decode(errors="replace")
            self.last_output = (self.last_output + text)[-_KEPT_OUTPUT:]
            if text.strip():
                log.warning("A guest printed: %s", text.rstrip())
            return self._on_output(len(data))
        # Bubblewrap holds the pipe too, so its end means that the last process is exiting.
        self._loop.remove_reader(self._output)
        os.close(self._output)
        return self.exited.set_result(self._process.wait())
