import os
import subprocess
import sys

PROGRAM = """
import asyncio, sys
from stepwire_temporal.models import warm_up

def forbid_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments)
        raise OSError("no network")

sys.addaudithook(forbid_network)
asyncio.run(warm_up())
print("litellm" in sys.modules)
"""


def test_warming_up_is_silent_and_uses_no_network():
    env = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM_")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
