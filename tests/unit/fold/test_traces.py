"""Conversations recorded from the stock package fold to what the stock client shows."""

import json

import pytest

from tests.support import DATA

TRACES = sorted((DATA / "traces").glob("*.json"))
ACTIONS = {"message.create": 0, "message.update": 1, "message.append": 5}


def test_all_traces_are_present():
    assert len(TRACES) == 20


@pytest.mark.parametrize("source", ["live", "history", "live twice", "history then live"])
@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_trace_folds_to_what_the_stock_client_shows(language, path, source):
    trace = json.loads(path.read_text())
    deliveries = {
        "live": trace["live"],
        "history": trace["history"],
        "live twice": [copy for delivery in trace["live"] for copy in (delivery, delivery)],
        "history then live": trace["history"] + trace["live"],
    }
    numbered = [raw | {"action": ACTIONS[raw["action"]]} for raw in deliveries[source]]
    summary = language.fold(numbered, agent_id=None)  # the recorded agent has no client id

    assert summary["messages"] == trace["expect"]["messages"]
    runs = [{"runId": run["runId"], "status": run["status"]} for run in summary["runs"]]
    assert runs == trace["expect"]["runs"]
