"""Names that are stored data: they are in users' workflow histories, ledgers and log settings.

Replay runs no activity, so it would pass with an activity or a payload's field renamed.
"""

import ast
import dataclasses
import functools
import json
import logging
import pkgutil
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from temporalio import activity, workflow

import stepwire
import stepwire_temporal
from stepwire.fold.prompt import chat_messages
from stepwire.fold.transcript import Draft
from stepwire.sessions.feeds import ledger_check
from stepwire.wire.events import Output
from stepwire_temporal import Agent, StepwirePlugin, subagent
from stepwire_temporal.app import as_app
from stepwire_temporal.langgraph import durable
from tests.support import ROOT
from tests.unit.replay.histories import DIRECTORY

RELEASED = json.loads((DIRECTORY.parent / "formats" / "workflow-names-1.json").read_text())

# Each is a constant of some module, under whatever name.
CONSTANTS = {
    "the header that names a run": "stepwire",
    "the header that names a subject": "stepwire-subject",
    "the memo and header that name an app": "stepwire.app",
    "the memo that holds an app's fingerprint": "stepwire.app.fingerprint",
    "the workflow that locks a task queue": "stepwire.queue-lock",
    "the signal that wakes a waiting workflow": "stepwire.wake",
    "the signal that tells a workflow of a Stop": "stepwire.run.stopped",
    "the activity that checks a queued run's turn": "stepwire.run.check_turn",
    "the activity that checks a resource's run": "stepwire.resource.check",
    "the place of waiters' records": "stepwire:waiters:",
    "the place and kind of resources' handles": ("stepwire:leases", "resource"),
    "the workflow that calls a run's hooks": "stepwire.hooks",
    "the activity that looks for hooks that are due": "stepwire.hooks.check",
    "the activity that calls on_usage": "stepwire.hooks.on_usage",
    "the activity that calls on_suspend": "stepwire.hooks.on_suspend",
    "the activity that calls on_end": "stepwire.hooks.on_end",
    "the memo that names a run's session": "stepwire.session",
    "the memo of an app that has hooks": "stepwire.has_hooks",
    "the kind of a caller's claims": "run.caller",
    "the kind of a model call's usage": "run.usage",
    "the kind of the messages that on_input passed": "inputs.passed",
    "the kind of what an adapter saved for a step": "adapter.step",
    "the table of the chunks of a graph's snapshots": "chunks",
    "the kind of a thread's record": "thread",
    "the kind of a thread run's record": "thread.run",
    "the kind of a due deletion's record": "deletion.due",
    "the kind of a resident's news": "news",
    "the kind of an MCP call's questions": "mcp",
    "the kind of a waiting approval's record": "approval",
    "the kind of a suspended child's record": "child.assignment",
    "the kind of a background tool's approvers": "child.approvers",
    "the kind of what a child has spent": "child.spending",
    "the activity that saves a child's assignment": "stepwire.child.save_assignment",
    "the activity that loads a child's assignment": "stepwire.child.load_assignment",
    "the kind of a snapshot's record": "fold.snapshot",
    "the key of a snapshot among a relay's messages": "~rules",
    "the kind of a shell's record": "sandbox.shell",
    "the place of a ledger's own records": "stepwire:ledger",
    "the kind of a ledger's id": "id",
    "the kind of a ledger's place in the deletions": "deletions",
    "the kind of a ledger's last deletion": "erased",
    "the kind of the last deletion that was vacuumed": "vacuumed",
    "the kind of the time of the last vacuum": "vacuumed_at",
    "the prefix of a ledger's channels": "stepwire:ledger:",
    "the message that announces a deletion": "stepwire-deleted",
    "the message that names the ledger in use": "stepwire-ledger",
}
# Both folds know stored runs and calls by these sentences.
SENTENCES = {
    "BUSY": "Another reply is in progress. Send this again when it has finished.",
    "NOT_RUN": "Not run: the reply ended before this call was made.",
}


@functools.cache
def constants():
    """The name and value of each literal constant in the two packages, wherever it is defined."""
    found = []
    for package in (stepwire, stepwire_temporal):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                match node:
                    case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                        found += zip(names, values, strict=True)
                    case ast.Assign([name], value):
                        found.append((name, value))
    return {(ast.unparse(name), ast.unparse(value)) for name, value in found}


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
        # No history holds a local activity's input, and this one's was None.
        and not (name.startswith("activity stepwire.agent.policy") and path.startswith("input"))
    ]

    assert required == []


def test_headers_channels_and_record_kinds_keep_their_values():
    values = {value for _, value in constants()}

    assert [what for what, value in CONSTANTS.items() if repr(value) not in values] == []
    assert ledger_check._DELETIONS == "stepwire:ledger:deletions"  # which is no literal
    assert ("STOP_RECORD", "'stop'") in constants()  # by name, since an update has this value too
    assert ("KEY_MARK", "(OWN_SESSION, 'key', 'mark')") in constants()


@pytest.mark.parametrize(("name", "sentence"), SENTENCES.items())
def test_the_sentences_that_the_folds_match_keep_their_words(name, sentence):
    sources = (ROOT / "client_js" / "src").rglob("*.ts")

    assert (name, repr(sentence)) in constants()
    assert any(f'const {name} = "{sentence}";' in path.read_text() for path in sources)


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
