"""Mistakes are reported where they are made."""

from datetime import timedelta

import pytest

from stepwire import ConfigurationError, InvalidInput
from stepwire_temporal import Agent, Budget, Resident, Resource, subagent, tool
from stepwire_temporal.app import as_app
from tests.apps.agents import lookup, refund


def nested(depth):
    tools = [subagent(nested(depth - 1), name="ask", description="Ask.")] if depth else []
    return Agent("openai/scripted", tools=tools)


def using(name):
    resource = Resource("shell", acquire=print, release=print)
    return tool(lookup.function, name=name, resources=[resource])


def test_children_nest_three_deep():
    assert as_app(nested(3)).activities
    with pytest.raises(ConfigurationError, match="at most 3 deep"):
        nested(4)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: subagent(Agent("m", tools=[refund]), name="a", description=""), "cannot answer"),
        (lambda: subagent(lookup, name="a", description=""), "takes an Agent"),
        (lambda: Budget(steps=0), "steps must be 1 or more"),
        (lambda: Budget(time=60), "positive timedelta"),
        (lambda: Agent("m", max_children=0), "max_children must be 1 or more"),
        (lambda: Resource("a b", acquire=print, release=print), "A resource's name"),
        (lambda: tool(lookup.function, resources=["shell"]), "a list of Resources"),
        (lambda: as_app(Agent("m", tools=[using("a"), using("b")])), "Two resources"),
    ],
)
def test_a_bad_definition_names_its_fault(make, problem):
    with pytest.raises(ConfigurationError, match=problem):
        make()


async def test_bad_news_is_refused_before_anything_connects():
    with pytest.raises(InvalidInput, match="cannot be empty"):
        await Resident("room").notify(" ")
    with pytest.raises(InvalidInput, match="every must be a timedelta of 1 s or more"):
        await Resident("room").notify("Patrol", every=timedelta(0))
