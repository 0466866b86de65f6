"""The agent that these tests run."""

from stepwire import Caller
from stepwire_temporal import Agent, tool


@tool(task_queue="outdoors")
async def forecast() -> str:
    """Tomorrow's weather."""
    return "Rain"


@tool
async def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@tool(browser=True)
def time_zone() -> None:
    """The user's time zone."""


agent = Agent(model="openai/scripted", tools=[forecast, weather, refund, time_zone])


def authorize(request, session):
    return Caller("ada") if request.headers.get("authorization") == "Bearer ada" else None
