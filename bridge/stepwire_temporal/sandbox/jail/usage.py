"""Limits on a guest as a whole. The kernel's own are for each process, and exempt root."""

import os
from contextlib import suppress
from pathlib import Path

from stepwire_temporal.sandbox.policy import MEGABYTE, Limits

_OWN_PROCESSES = 2  # bubblewrap's first process, and our Python


def excess(pid: int, limits: Limits) -> str | None:
    """What the guest that has this process uses too much of, if anything."""
    table = Path(f"/proc/{pid}/root/proc")
    processes = [entry for entry in table.iterdir() if entry.name.isdigit()]
    if len(processes) > limits.processes + _OWN_PROCESSES:
        return f"started more than {limits.processes} processes (limits.processes)"
    pages = 0
    for process in processes:
        with suppress(OSError, IndexError):  # it has just ended
            pages += int((process / "statm").read_bytes().split()[1])
    if pages * os.sysconf("SC_PAGE_SIZE") > limits.memory_mb * MEGABYTE:
        return f"used more than {limits.memory_mb} MB of memory (limits.memory_mb)"
    return None
