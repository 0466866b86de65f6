"""Names that are stored data: they are in users' workflow histories, ledgers and log settings.

Replay runs no activity, so it would pass with an activity or a payload's field renamed.
"""

import dataclasses
import json
import logging
import pkgutil
from typing import get_args, get_type_hints

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from temporalio import activity, workflow

from stepwire.fold.prompt import chat_messages
from stepwire.fold.transcript import Draft
from stepwire.wire.events import Output
from stepwire_temporal import Agent, StepwirePlugin, subagent
from stepwire_temporal.app import as_app
from stepwire_temporal.langgraph import durable
from tests.unit.replay.histories import DIRECTORY

RELEASED = json.loads((DIRECTORY.parent / "formats" / "workflow-names-1.json").read_text())

CONSTANTS = {
    "stepwire_temporal.runs.context:HEADER": "stepwire",
    "stepwire_temporal.runs.context:SUBJECT_HEADER": "stepwire-subject",
    "stepwire_temporal.runs.apps:APP_KEY": "stepwire.app",
    "stepwire_temporal.loop.requests:STOP_RECORD": "stop",
    "stepwire_temporal.gateway.auth:THREAD_RECORD": "thread",
    "stepwire_temporal.gateway.threads.thread:RUN_RECORD": "thread.run",
    "stepwire_temporal.loop.resident:KIND": "news",
    "stepwire_temporal.loop.resources:_SHELF": ("stepwire:leases", "resource"),
    "stepwire_temporal.sandbox.shell:_LAST_GUEST": "sandbox.shell",
    "stepwire_temporal.adapters.langgraph.store:_CLAIM": "graph.claim",
    "stepwire_temporal.adapters.langgraph.store:_HEAD": "graph.head",
    "stepwire_temporal.adapters.langgraph.store:_STATE": "graph.state",
    "stepwire_temporal.adapters.langgraph.store:_RESULT": "graph.result",
    "stepwire_temporal.adapters.langgraph.store:_STATEFUL": "graph.stateful",
    "stepwire_temporal.adapters.langgraph.store:_RECORDS_OF": "graph.records.",
}


def fields_of(kind, path):
    """Each field that a payload of this type holds, and whether a payload may leave it out."""
    if not dataclasses.is_dataclass(kind):
        for inner in get_args(kind):
            yield from fields_of(inner, path)
        return
    hints = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        yield f"{path}.{field.name}", not is_required
        yield from fields_of(hints[field.name], f"{path}.{field.name}")


def payloads_of(definition):
    fields = dict(fields_of(getattr(definition, "ret_type", None), "result"))
    for kind in definition.arg_types or ():
        fields.update(fields_of(kind, "input"))
    return fields


def registered():
    """What workers register for an agent with a sub-agent and for a graph, by name."""
    helper = subagent(Agent("openai/scripted"), name="helper", description="Helps.")
    graph = StateGraph(MessagesState).add_node("node", lambda _: None).add_edge(START, "node")
    apps = [as_app(Agent("openai/scripted", tools=[helper])), durable(graph.compile())]
    plugin = StepwirePlugin()
    activities = [*plugin.activities, *(each for app in apps for each in app.activities)]
    workflows = plugin.workflows([each for app in apps for each in (app.workflow, *app.workflows)])
    names = {}
    for each in map(activity._Definition.must_from_callable, activities):
        names[f"activity {each.name}"] = payloads_of(each)
    for each in map(workflow._Definition.must_from_class, workflows):
        names[f"workflow {each.name}"] = payloads_of(each)
        for name, signal in each.signals.items():
            names[f"signal {each.name} {name}"] = payloads_of(signal)
        for name, update in each.updates.items():
            names[f"update {each.name} {name}"] = payloads_of(update)
    return names


def test_every_released_name_is_still_registered():
    assert RELEASED.keys() - registered().keys() == set()


def test_payloads_keep_their_released_fields():
    today = registered()

    lost = {name: set(fields) - today[name].keys() for name, fields in RELEASED.items()}

    assert {name: fields for name, fields in lost.items() if fields} == {}


def test_a_field_that_released_payloads_lack_has_a_default():
    today = registered()

    required = [
        (name, path)
        for name, fields in RELEASED.items()
        for path, is_optional in today[name].items()
        if not is_optional
        and path not in fields
        and path.rpartition(".")[0] in ("input", "result", *fields)
    ]

    assert required == []


@pytest.mark.parametrize(("name", "value"), CONSTANTS.items())
def test_headers_and_record_kinds_keep_their_values(name, value):
    assert pkgutil.resolve_name(name) == value


def test_a_stored_calls_provider_fields_are_read_under_their_released_key():
    reply = Draft("reply", "reply", "assistant")
    metadata = '{"litellm": {"thought_signature": "s"}}'
    stored = Output(run_id="run", message_id="reply", codec={"providerMetadata": metadata})
    reply.add({"type": "tool-weather", "toolCallId": "call", "state": "input-available"}, stored)

    (call,) = chat_messages([reply])[0]["tool_calls"]

    assert call["provider_specific_fields"] == {"thought_signature": "s"}


@pytest.mark.parametrize(
    ("module", "logger"),
    [
        ("stepwire.relay:serve", "stepwire.relay"),
        ("stepwire_temporal.sandbox:shell_tool", "stepwire_temporal.sandbox.audit"),
    ],
)
def test_documented_loggers_keep_their_names(module, logger):
    pkgutil.resolve_name(module)

    assert isinstance(logging.root.manager.loggerDict[logger], logging.Logger)
