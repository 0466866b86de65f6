"""Stands in for `python -u -c CODE`, and has the kit's fork server run the code.

xdist starts its workers with it, so that they too begin with the slow imports done.
"""

import os
import signal
import sys
from pathlib import Path

from stepwire_temporal.testing.forking import ForkedChild, Job, fork_server


def run_code():
    exec(sys.argv.pop(), {"__name__": "__main__"})


if __name__ == "__main__":
    fork_server(sys.argv[1])
    function, argv = "tests.forked_python:run_code", ["-c", sys.argv[-1]]
    path = [str(Path(__file__).parents[1]), *sys.path]
    child = ForkedChild(Job(function, argv, dict(os.environ), Path.cwd(), path), [0, 1, 2])
    signal.signal(signal.SIGINT, lambda number, _: os.kill(child.pid, number))
    sys.exit(child.poll(None))
