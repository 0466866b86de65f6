import json
from pathlib import Path

from temporalio.client import WorkflowHistory

DIRECTORY = Path(__file__).parents[2] / "data" / "histories"


def load(path):
    stored = json.loads(path.read_text())
    return WorkflowHistory.from_json(stored["workflowId"], {"events": stored["events"]})
