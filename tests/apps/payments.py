"""An agent whose tools show exactly what they were given."""

from typing import Any

from pydantic import BaseModel

from stepwire_temporal import Agent, tool


class Payee(BaseModel):
    name: str


@tool(approval=True)
def transfer(
    account: int, payee: Payee | None = None, notify: bool = True, notes: Any = None
) -> list[Any]:
    """Send money to an account."""
    return [account, payee, notify, notes]


@tool(browser=True)
def highlight(row: int) -> None:
    """Highlight a row."""


agent = Agent(model="openai/scripted", tools=[transfer, highlight])
