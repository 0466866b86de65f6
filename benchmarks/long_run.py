"""`make long-run`: one run of 2,000 steps, which continues as new whenever Temporal suggests it."""

import asyncio
import sys
import time

from stepwire_temporal import Agent, tool
from stepwire_temporal.testing import Stack
from stepwire_temporal.testing.model import ModelRequest, Move, ToolCall


@tool
async def count(number: int) -> int:
    """Give the next number."""
    return number + 1


agent = Agent(model="openai/scripted", tools=[count], max_steps=1_000_000)


async def main(steps: int) -> None:
    def reply(request: ModelRequest) -> Move:
        done = int(request.tool_results[-1]) if request.tool_results else 0
        return ToolCall("count", {"number": done}) if done < steps // 2 else "Counted."

    async with Stack("benchmarks.long_run:agent") as stack:
        script = stack.model.on("Count", reply)
        client = await stack.client()
        started = time.monotonic()
        run = await client.wait(await client.send("Count"))
        seconds = time.monotonic() - started

        await stack.assert_agreement(client, timeout=120)
        assert (run.status, len(run.steps), len(run.openings)) == (
            "complete",
            steps // 2 * 2 + 1,
            1,
        )
        temporal = await stack.temporal_client()
        lengths = [
            w.history_length async for w in temporal.list_workflows(f"WorkflowId='{run.id}'")
        ]
        times = [request.received_at for request in script.requests]
        tenth = len(times) // 10
        print(f"{len(run.steps):,} steps in {seconds:.0f} s, over {len(lengths)} workflow runs")
        print(f"Longest history: {max(lengths):,} events")
        for name, span in (("first", times[tenth] - times[0]), ("last", times[-1] - times[~tenth])):
            print(f"Per step, in the {name} tenth: {span / tenth / 2 * 1000:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
