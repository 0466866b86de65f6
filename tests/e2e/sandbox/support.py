"""Loopback mocks, and a guest that a test holds directly."""

import gzip
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent
from types import SimpleNamespace

from stepwire_temporal.sandbox.audit import Principal
from tests.support import ROOT

EXAMPLES = ROOT / "examples" / "sandbox"
ALICE = Principal("session", "invocation", "alice")
WEATHER_KEY = "fake/weather+key=0123"
MAPS_KEY = "fake-maps-key-4567"


class Mock(ThreadingHTTPServer):
    """An API that records its requests, and is careless with the key that it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(SimpleNamespace(path=self.path, headers=headers, body=body))
        path, _, query = self.path.partition("?")
        key = headers.get("authorization", "")
        match path.rpartition("/")[2]:
            case "echo":
                self._answer(401, f"Wrong key: {key}".encode(), {"x-key": key})
            case "zipped":
                self._answer(200, gzip.compress(key.encode()), {"content-encoding": "gzip"})
            case "packed":
                self._answer(200, key.encode()[::-1], {"content-encoding": "backwards"})
            case "moved":
                self._answer(307, b"", {"location": query})
            case _:
                self._answer(200, b"sunny", {"set-cookie": "login=1"})

    do_POST = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def lend(name, destination, **more):
    """The policy's table for NAME_KEY."""
    settings = {"destination": destination, "url_variable": f"{name}_URL", **more}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    return "\n".join([f"[credentials.{name}_KEY]", *lines, ""])


class Shell:
    """A shell's guest, with each decision that was made about it."""

    def __init__(self, guest, limits):
        self.guest = guest
        self.decisions = []
        self._job = {"seconds": limits.seconds, "kept": 20_000, "output": limits.output_mb << 20}

    @property
    def denials(self):
        return [decision.denial for decision in self.decisions if decision.denial]

    def working(self, grace=5):
        return self.guest.working(ALICE, self.decisions.append, "a command", grace)

    def send(self, command):
        self.guest.send(self._job | {"command": command})

    async def run(self, command):
        with self.working():
            self.send(command)
            return await self.guest.receive()

    async def python(self, source):
        """What the source gives to `show`."""
        result = await self.run(python(source))
        assert result["exit_code"] == 0, result
        return [json.loads(line) for line in result["output"].splitlines()]


_PRELUDE = """
import json, os
from os import environ as env

def show(value):
    print(json.dumps(value))

def call(url, key=None, method="GET", body=None, **headers):
    from http.client import HTTPConnection
    address, _, path = url.removeprefix("http://").partition("/")
    connection = HTTPConnection(address)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    connection.request(method, f"/{path}", body, headers)
    answer = connection.getresponse()
    show({"status": answer.status, "headers": dict(answer.headers), "body": answer.read().decode()})

def attempt(action, *arguments):
    try:
        action(*arguments)
        show("done")
    except (OSError, MemoryError) as error:
        show(getattr(error, "strerror", "MemoryError"))
"""


def python(source):
    return f"python -S -c {shlex.quote(_PRELUDE + dedent(source))}"


def records(run):
    """The sandbox's entries in a run's timeline."""
    return [tries[0].start.label for key, tries in run.steps.items() if key.startswith("sandbox:")]
