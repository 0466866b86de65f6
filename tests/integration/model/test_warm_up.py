import os
import subprocess
import sys

PROGRAM = """
import asyncio, gc, os, sys
from stepwire_temporal import Agent
from stepwire_temporal.models import Model

def forbid_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments)
        raise OSError("no network")

class Own(Model):
    async def stream(self, request): ...

def host():
    settings = {name for name in os.environ if name.startswith("LITELLM_")}
    return settings, gc.get_freeze_count(), gc.isenabled()

sys.addaudithook(forbid_network)
before = host()
for model in (Own(), "openai/gpt-4.1"):
    asyncio.run(Agent(model).to_app().prepare())
    print("litellm" in sys.modules)

from litellm.anthropic_beta_headers_manager import has_beta_headers_config
has_beta_headers_config("anthropic")  # as a first request to Anthropic would
print(host() == before)
"""


def test_only_a_named_model_loads_litellm_which_is_silent_offline_and_leaves_no_setting():
    env = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM_")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\nTrue\nTrue\n", "")
