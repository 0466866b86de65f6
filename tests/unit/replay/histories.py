import json

from temporalio.client import WorkflowHistory

from tests.support import DATA

DIRECTORY = DATA / "histories"


def load(path):
    stored = json.loads(path.read_text())
    return WorkflowHistory.from_json(stored["workflowId"], {"events": stored["events"]})
