"""Conversations recorded from the stock package fold to what the stock client shows."""

import json
from pathlib import Path

import pytest

from stepwire.fold.conversation import Conversation
from stepwire.wire.message import Message

TRACES = sorted((Path(__file__).parents[1] / "data" / "traces").glob("*.json"))
ACTIONS = {"message.create": 0, "message.update": 1, "message.append": 5}


def fold(deliveries):
    conversation = Conversation(agent_id=None)  # the recorded agent has no client id
    for delivery in deliveries:
        conversation.apply(Message.from_ably({**delivery, "action": ACTIONS[delivery["action"]]}))
    return conversation


def test_all_traces_are_present():
    assert len(TRACES) == 20


@pytest.mark.parametrize("source", ["live", "history", "live twice", "history then live"])
@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_trace_folds_to_what_the_stock_client_shows(path, source):
    trace = json.loads(path.read_text())
    deliveries = {
        "live": trace["live"],
        "history": trace["history"],
        "live twice": [copy for delivery in trace["live"] for copy in (delivery, delivery)],
        "history then live": trace["history"] + trace["live"],
    }
    conversation = fold(deliveries[source])

    assert conversation.messages == trace["expect"]["messages"]
    runs = [{"runId": run.id, "status": run.status} for run in conversation.runs]
    assert runs == trace["expect"]["runs"]
