import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.extended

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
    settings.discard("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")
    return settings, gc.get_freeze_count(), gc.isenabled()

sys.addaudithook(forbid_network)
before = host()
for model in (Own(), "deepseek/any", "openai/gpt-6-luna", "gemini/any"):
    asyncio.run(Agent(model).to_app().prepare())
    print(*sorted({"anthropic", "litellm", "openai"} & set(sys.modules)))

from litellm.anthropic_beta_headers_manager import has_beta_headers_config
has_beta_headers_config("anthropic")  # as a first request to Anthropic would
print(host() == before)
"""


def test_a_model_loads_only_what_it_needs_and_that_silently_and_offline():
    env = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM_")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("\n\n\nlitellm openai\nTrue\n", "")
