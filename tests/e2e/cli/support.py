import asyncio
import os
import subprocess
import sys
from pathlib import Path

from tests.support import eventually

APP = "tests.e2e.cli.app:agent"
STEPWIRE = str(Path(sys.executable).with_name("stepwire"))


def living_processes():
    """Each process that is not a zombie, as (pid, parent)."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = map(str.split, table.splitlines())
    return [tuple(map(int, row[:2])) for row in rows if not row[2].startswith("Z")]


def family_of(ancestor):
    """The ids of a process and all of its descendants."""
    table, family = living_processes(), {ancestor}
    while added := {pid for pid, parent in table if parent in family} - family:
        family |= added
    return family


async def all_gone(pids):
    await eventually(lambda: not pids & {pid for pid, _ in living_processes()}, timeout=10)


class Command:
    """The installed `stepwire` command, on pipes or on a terminal."""

    def __init__(self, arguments, env, terminal):
        self.output = ""
        if terminal:
            reading, theirs = os.openpty()
            self._keys, stdin = os.dup(reading), os.dup(theirs)
        else:
            (reading, theirs), (stdin, self._keys) = os.pipe(), os.pipe()
        self.process = subprocess.Popen(
            [STEPWIRE, *arguments], env=env, stdin=stdin, stdout=theirs, stderr=theirs
        )
        os.close(stdin)
        os.close(theirs)
        self._reading, self._received = reading, b""
        asyncio.get_running_loop().add_reader(reading, self._read)

    def _read(self):
        try:
            data = os.read(self._reading, 1 << 16)
        except OSError:  # how a terminal ends
            data = b""
        self._received += data
        self.output = self._received.decode(errors="replace")
        if not data:
            self._stop_reading()

    def _stop_reading(self):
        if self._reading is not None:
            asyncio.get_running_loop().remove_reader(self._reading)
            os.close(self._reading)
            self._reading = None

    def type(self, text):
        os.write(self._keys, text.encode())

    def end_input(self):
        if self._keys is not None:
            os.close(self._keys)
            self._keys = None

    async def shows(self, text, times=1):
        try:
            await eventually(lambda: self.output.count(text) >= times)
        except TimeoutError:
            raise AssertionError(f"{text!r} is not in {self.output!r}") from None

    async def exit_status(self):
        await eventually(lambda: self._reading is None and self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        self._stop_reading()
        self.end_input()
