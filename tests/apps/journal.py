"""Lets a test see what ran in a worker process, and hold it up. Both go through files."""

import json
import os
from pathlib import Path

from tests.support import eventually

VARIABLE = "TEST_JOURNAL"


class Journal:
    def __init__(self, directory=None):
        self.directory = Path(directory or os.environ[VARIABLE])
        self.env = {VARIABLE: str(self.directory)}

    def record(self, what, **facts):
        with (self.directory / "entries").open("a") as file:
            file.write(json.dumps({"what": what, "pid": os.getpid(), **facts}) + "\n")

    def entries(self, what):
        path = self.directory / "entries"
        lines = path.read_text().splitlines() if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    async def wait_for(self, what, count=1):
        await eventually(lambda: len(self.entries(what)) >= count)
        return self.entries(what)[count - 1]

    def open(self, gate):
        (self.directory / f"gate-{gate}").touch()

    def is_open(self, gate):
        return (self.directory / f"gate-{gate}").exists()

    async def pass_through(self, gate):
        await eventually(lambda: self.is_open(gate), timeout=None)
