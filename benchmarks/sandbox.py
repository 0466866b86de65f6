"""What the sandbox adds to the time to first token. Usage: python -m benchmarks.sandbox [ROUNDS]"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, chdir, suppress
from pathlib import Path

import psutil

from stepwire_temporal.sandbox.host import Host
from stepwire_temporal.sandbox.policy import Policy
from stepwire_temporal.testing import ScriptedModel, Stack

_GRAPH = """
from langchain.agents import create_agent

graph = create_agent("openai:scripted")
"""
_POLICY = """
[limits]
warm_guests = {warm}

[credentials.OPENAI_API_KEY]
destination = "{url}"
url_variable = "OPENAI_BASE_URL"
"""
_QUIET_SECONDS = 0.5
_COLD_ROUNDS = 3  # each takes seconds


async def first_token_ms(stack: Stack) -> float:
    """From sending a message in a new session to its reply's first text, on an instant model."""
    client = await stack.client()

    def has_text() -> bool:
        return any(part.get("text") for reply in client.messages[1:] for part in reply["parts"])

    started = time.perf_counter()
    sending = asyncio.create_task(client.send("Hello"))
    await client.until(has_text)
    elapsed = time.perf_counter() - started
    await client.wait(await sending)
    return elapsed * 1000


async def until_guests_are_idle() -> None:
    def cpu_seconds() -> float:
        total = 0.0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2]) if _is_guest(process) else 0
        return total

    before = None
    while before != (before := cpu_seconds()):
        await asyncio.sleep(_QUIET_SECONDS)


def _is_guest(process: psutil.Process) -> bool:
    return "stepwire_temporal.sandbox.inside.graph" in process.cmdline()


async def shell_start_ms(host: Host) -> float:
    started = time.perf_counter()
    guest = await host.launch("shell")
    elapsed = time.perf_counter() - started
    guest.close()
    await guest.exited
    return elapsed * 1000


async def measure(rounds: int) -> dict[str, list[float]]:
    async with AsyncExitStack() as cleanup:
        model = cleanup.enter_context(ScriptedModel())
        Path("agent.py").write_text(_GRAPH)
        plain = await cleanup.enter_async_context(Stack("agent:graph", env=model.env))
        stacks = {"no sandbox": plain}
        for name, warm in (("warm guest", 1), ("cold guest", 0)):
            (policy := Path(f"{warm}.toml")).write_text(_POLICY.format(warm=warm, url=model.url))
            stack = Stack("agent:graph", sandbox=policy, env=model.env, temporal=plain.temporal)
            stacks[name] = await cleanup.enter_async_context(stack)
        host = Host(Policy(), Path.cwd(), sources=False)
        times: dict[str, list[float]] = {name: [] for name in (*stacks, "a shell's start")}
        for number in range(rounds + 1):
            if number > _COLD_ROUNDS:
                stacks.pop("cold guest", None)
            for name, stack in stacks.items():
                times[name].append(await first_token_ms(stack))
                await until_guests_are_idle()
            times["a shell's start"].append(await shell_start_ms(host))
        return {name: values[1:] for name, values in times.items()}  # the first warms workers up


def main() -> None:
    with tempfile.TemporaryDirectory() as project, chdir(project):
        times = asyncio.run(measure(int(sys.argv[1]) if sys.argv[1:] else 15))
    for name, values in times.items():
        print(f"{name:16} median {statistics.median(values):7,.0f} ms, best {min(values):7,.0f} ms")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
