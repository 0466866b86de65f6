"""An app whose tool calls a bank, which its tests must keep it from."""

import os
from datetime import timedelta

from temporalio import activity, workflow

from stepwire import Invocation
from stepwire_temporal import Agent, App, open_run, open_step, tool
from tests.apps.journal import Journal

GREETING = "Hello."


async def call_bank(amount):
    Journal().record("bank", amount=amount)
    return f"refunded by {os.environ.get('BANK', 'the real bank')}"


@tool
async def refund(amount: int) -> str:
    """Refund an amount."""
    return await call_bank(amount)


agent = Agent(model="openai/scripted", tools=[refund])


@activity.defn
async def say(text: str) -> None:
    async with open_step() as step:
        await step.send(text)


@workflow.defn
class Greeter:
    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        async with open_run(invocation):
            patience = timedelta(seconds=30)
            await workflow.execute_activity(say, GREETING, start_to_close_timeout=patience)


greeter = App(workflow=Greeter, activities=[say])
