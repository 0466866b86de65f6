"""Each example, run as its docstring says."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stepwire_temporal.devtools.servers import reserve_port
from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.support import ROOT, assert_all_agree, attempts, calls, texts


@pytest.mark.stack("examples/agent.py:agent")
async def test_agent(stack):
    script = stack.model.on(
        "Refund my kettle",
        ToolCall("order_status", {"order_id": "1001"}),
        ToolCall("refund", {"order_id": "1001"}),
        "Done.",
    )
    client = await stack.client()

    await client.wait(await client.send("Refund my kettle"))
    run = await client.wait(await client.approve(calls(client)[1]["toolCallId"]))

    status, refund = script.requests[2].tool_results
    assert (run.status, status) == ("complete", "a kettle, delivered")
    assert refund.startswith("Refunded order 1001")


@pytest.mark.extended
@pytest.mark.stack("examples/own_workflow.py:app")
async def test_own_workflow_in_one_file_with_the_sandbox_on(stack, stock):
    stack.model.on("Why?", "Because. ")
    review = stack.model.on("Name one weakness of that answer.", "Too short.")
    story = stack.model.on("A story", ["Once", Hang()])
    client = await stack.client()

    await client.wait(await client.send("Why?"))
    assert texts(client) == ["Why?", "Because. Too short."]
    assert review.requests[0].messages[1] == {"role": "assistant", "content": "Because. "}

    run_id = await client.send("A story")
    await client.until(lambda: texts(client)[-1] == "Once")
    await client.cancel()
    await story.requests[0].wait_for_disconnect()
    assert (await client.wait(run_id)).status == "cancelled"
    assert len(review.requests) == 1
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.stack("examples/explicit_api.py:app")
async def test_explicit_api(stack, stock):
    client = await stack.client()

    run = await client.wait(await client.send("hello there"))

    assert texts(client) == ["hello there", "HELLO! THERE! "]
    assert list(run.steps) == [f"{run.id}-2"]
    assert (run.status, attempts(run)) == ("complete", [["complete"]])
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.extended
@pytest.mark.stack("tests.apps.agents:agent")
async def test_subscriber(stack):
    gate = Gate()
    stack.model.on("Hello", ["Goodb", gate, Cut()], "Hello\x1b[2J to you.")
    arguments = ["examples/subscriber.py", stack.gateway.url, stack.session_name(), "Hello"]

    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    assert await process.stdout.readexactly(5) == b"Goodb"
    gate.open()
    output, _ = await process.communicate()

    assert output.decode().splitlines() == [
        "",
        "[that attempt failed; trying again]",
        "Hello[2J to you.",
        "[complete]",
    ]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [([], "usage: subscriber.py"), (["http://127.0.0.1:{port}", "a", "Hi"], "gateway")],
)
def test_the_subscriber_says_what_is_wrong(arguments, problem):
    with reserve_port() as port:
        command = [sys.executable, "examples/subscriber.py"]
        command += (argument.format(port=port) for argument in arguments)
        done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode != 0
    assert problem in done.stderr
    assert "Traceback" not in done.stderr


def test_the_index_leads_to_every_example():
    folder = ROOT / "examples"
    links = re.findall(r"\]\((.*?)\)", (folder / "README.md").read_text())
    present = {path.name for path in folder.glob("[a-z]*")}

    assert {link.partition("/")[0] for link in links} == present
    assert all((folder / link).exists() for link in links)


@pytest.mark.extended
async def test_the_tour_of_the_support_assistant():
    readme = (ROOT / "examples/support/README.md").read_text()
    tour = re.findall(r"^```sh\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": asyncio.subprocess.PIPE, "cwd": ROOT, "env": os.environ | {"PATH": path}}
    site = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "examples.support", "--port=0", **options
    )
    try:
        url = re.search(r"http://[\d.:]+", (await site.stdout.readline()).decode())[0]
        script = tour.replace("http://127.0.0.1:8000", url)
        shell = await asyncio.create_subprocess_exec("bash", "-c", script, **options)
        output = (await shell.communicate())[0].decode()
    finally:
        site.send_signal(signal.SIGINT)
        status = await site.wait()

    in_order = [
        "Goods can be returned for 30 days.",
        "Refunded $40 on A-1.",
        "A caller with the role manager has to decide.",
        "Please do not send card numbers.",
        '"tool":"refund"',
        'Allow refund {"amount": 900, "order": "A-2"}?',
        "\nRefunded $900 on A-2.",
        "A-2 is at the depot.",
        '"title":"What is the policy?"',
        '{"customer":"ann","title":"The kettle is broken","priority":"high"}',
    ]
    for text in in_order:
        assert text in output
        output = output.partition(text)[2]
    assert status == 0
