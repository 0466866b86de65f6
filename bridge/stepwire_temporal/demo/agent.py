"""The demo agent. Its tools are real, so it works with a real model too."""

import asyncio
import math
import random
import tempfile
from typing import Annotated

from pydantic import Field

from stepwire_temporal import Agent, ToolContext, tool


@tool
async def roll_dice(count: Annotated[int, Field(ge=1, le=10)], context: ToolContext) -> list[int]:
    """Roll six-sided dice, one after another.

    Args:
        count: How many dice to roll.
    """
    rolls: list[int] = []
    for _ in range(count):
        await asyncio.sleep(0.4)  # slow enough to watch
        rolls.append(random.randint(1, 6))
        context.progress(rolls)
    return rolls


@tool
def count_primes(below: Annotated[int, Field(ge=2, le=50_000_000)]) -> int:
    """Count the prime numbers below a limit."""
    is_prime = bytearray([0, 0]) + bytearray([1]) * (below - 2)
    for factor in range(2, math.isqrt(below) + 1):
        if is_prime[factor]:
            is_prime[factor * factor :: factor] = bytes(len(range(factor * factor, below, factor)))
    return is_prime.count(1)


@tool(approval=True)
def save_note(text: str) -> str:
    """Save a note to a new temporary file, and give the file's path."""
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="stepwire-note-", suffix=".txt", delete=False
    ) as file:
        file.write(text + "\n")
    return file.name


@tool(browser=True)
def browser_time_zone() -> None:
    """Ask the user's browser for its time zone."""


agent = Agent(
    model="openai/stepwire-demo",
    instructions=(
        "You are the demo assistant of stepwire, a library for durable AI streams on Temporal. "
        "Answer briefly, in Markdown, and use your tools when they help."
    ),
    tools=[roll_dice, count_primes, save_note, browser_time_zone],
)
