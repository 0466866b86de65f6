"""TCP ports: taking the one that was asked for, and finding one that stays ours."""

import errno
import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from stepwire.errors import ConfigurationError

LOOPBACK = "127.0.0.1"
# Below the range that kernels use for outgoing connections, which could take a restarting port.
_QUIET_PORTS = range(20000, 32000)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, or an error that names the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigurationError(
                f"Port {port} is in use. Stop what is using it, or choose another with --port."
            ) from None
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {error}") from None


@contextmanager
def reserve_port(seed: str | None = None) -> Iterator[int]:
    """A free loopback port that no other caller is given. One seed prefers one port."""
    for port in random.Random(seed).sample(_QUIET_PORTS, 200):
        # The UDP port of the same number is the lock: it holds while the server is down.
        with socket.socket(type=socket.SOCK_DGRAM) as lock:
            try:
                lock.bind((LOOPBACK, port))
                socket.create_server((LOOPBACK, port)).close()
            except OSError:
                continue
            yield port
            return
    raise ConfigurationError("No free port was found on the loopback interface.")


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
