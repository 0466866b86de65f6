"""The manual's examples."""

import tempfile
from functools import partial

import pytest

from stepwire_temporal.testing.model import Hang, ToolCall
from tests.e2e.docs.examples import names_of
from tests.integration.investigations.support import on_stop, report
from tests.support import eventually, texts

pytestmark = pytest.mark.extended


async def test_the_manuals_examples(start_stack, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    page = names_of("docs/sub-agents.md")
    stack = await start_stack(page.agent)
    page.Resident = partial(page.Resident, task_queue=stack.task_queue)
    work = [ToolCall("research", {"task": "Why?"}), ToolCall("note", {"text": "db-2"})]
    alert = stack.model.on("Disk full", work, ToolCall("scan_logs", {"service": "db"}), "Waiting.")
    stack.model.on("Why?", "The logs.")
    reading = stack.model.on(report("scan_logs-2", "db: the disk is full"), Hang())
    on_stop(stack, "Rolled back.", "It was the logs.")
    client = await stack.client("incident-42")

    await page.on_alert("Disk full")
    await reading.wait_for_request(1)
    assert [*tmp_path.glob("scratch-*")]
    await page.hint()
    await page.wrap_up()

    assert capsys.readouterr().out == "It was the logs.\n"
    assert alert.requests[1].tool_results == ["The logs.", "db-2\n"]
    await client.until(lambda: "The 14:20 deploy is the suspect." in texts(client))
    await eventually(lambda: not [*tmp_path.glob("scratch-*")])
