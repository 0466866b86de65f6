import re
import signal

import pyte
import pytest

from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, ToolCall
from tests.e2e.cli.support import APP
from tests.support import eventually, publish_only

pytestmark = pytest.mark.stack(APP)

HOSTILE = "\x1b]0;title\x07[bold]plain[/bold]"
HOSTILE_SHOWN = r"\x1b]0;title\x07[bold]plain[/bold]"


def screen_of(command):
    screen = pyte.Screen(80, 24)
    pyte.Stream(screen).feed(command.output)
    return "\n".join(line.rstrip() for line in screen.display)


@pytest.mark.extended
async def test_chat_on_pipes(stack, command):
    model = stack.model
    model.on("Weather?", ToolCall("weather", {"city": "Tromsø"}), f"Fine. {HOSTILE}")
    approved = model.on("Refund A", ToolCall("refund", {"order": "A"}), "Done.")
    denied = model.on("Refund B", ToolCall("refund", {"order": "B"}), "Left alone.")
    answered = model.on("Zone?", ToolCall("time_zone"), "Noted.")
    model.on("Again", "One.", "Two.")
    model.on("Changed", "Three.")
    chat = command("chat", "piped", "--url", stack.gateway.url)
    chat.type("\ufeffWeather?\r\n\nRefund A\nYes\nRefund B\nno, too late\nZone?\nEurope/Oslo\n")
    chat.type("Again\n/regenerate\n/edit Changed")
    chat.end_input()
    assert await chat.exit_status() == 0, chat.output
    assert chat.output.splitlines()[1:] == [
        '* weather {"city": "Tromsø"}',
        '  weather gave "Sunny in Tromsø"',
        f"Fine. {HOSTILE_SHOWN}",
        '* refund {"order": "A"}',
        'Allow refund {"order": "A"}?',
        '  refund gave "Refunded A"',
        "Done.",
        '* refund {"order": "B"}',
        'Allow refund {"order": "B"}?',
        "  refund was denied: too late",
        "Left alone.",
        "* time_zone {}",
        "Type the result of time_zone {}",
        '  time_zone gave "Europe/Oslo"',
        "Noted.",
        "One.",
        "Two.",
        "Three.",
    ]
    assert "Refunded A" in approved.requests[1].tool_results[0]
    assert "too late" in denied.requests[1].tool_results[0]
    assert "Europe/Oslo" in answered.requests[1].tool_results[0]

    model.on("Break", HttpError(400, HOSTILE))
    rejoined = command("chat", "piped", "--url", stack.gateway.url)
    rejoined.type("Break\n")
    rejoined.end_input()
    assert await rejoined.exit_status() == 1
    assert "> Changed\nThree.\n[failed: " in rejoined.output
    assert "ModelError" in stack.worker.log
    assert "Traceback" not in stack.worker.log
    assert "\x1b" not in rejoined.output + stack.worker.log


@pytest.mark.extended
async def test_chat_retries_a_run_and_marks_a_message_that_was_not_taken(stack, command):
    script = stack.model.on("Shaky", ToolCall("weather", {"city": "Oslo"}), HttpError(400), "Dry.")
    await publish_only(await stack.client("retried"), "Never posted")
    chat = command("chat", "retried", "--url", stack.gateway.url)

    chat.type("Shaky\n/retry\n")

    await chat.shows("Dry.")
    assert "> Never posted\n[not taken: skipped]" in chat.output
    assert chat.output.count("* weather") == 1
    assert "Sunny in Oslo" in script.requests[-1].tool_results[0]


async def test_chat_approves_only_what_it_has_shown(stack, command):
    long_order = "x" * 50_000 + "\u200b"
    same_id = [ToolCall("refund", {"order": order}, id="a") for order in (long_order, "other")]
    stack.model.on("Refund", *same_id)
    client = await stack.client("shown")
    await client.wait(await client.send("Refund"))
    chat = command("chat", "shown", "--url", stack.gateway.url)
    await chat.shows(f'Allow refund {{"order": "{"x" * 50_000}\\u200b"}}?')

    run = await client.wait(await client.regenerate())
    chat.type("y\n")

    await chat.shows("Error: ")
    await chat.shows('Allow refund {"order": "other"}?')
    assert run.status == "suspended"


@pytest.mark.extended
async def test_chat_on_a_terminal_replaces_a_failed_attempt_and_stops(stack, command):
    seen = Gate()
    stack.model.on("Retry", ["Doomed words", seen, Cut()], f"Good words {HOSTILE}")
    endless = stack.model.on("Go on", ["Once upon", Hang()])
    chat = command("chat", "--url", stack.gateway.url, terminal=True)

    async def at_prompt():
        await eventually(lambda: screen_of(chat).rstrip().endswith("\n>"))

    await at_prompt()
    chat.type("Retry\r")
    await eventually(lambda: "Doomed words" in screen_of(chat))
    seen.open()
    await chat.shows("Good words")
    await at_prompt()
    assert "Doomed" not in screen_of(chat)
    assert f"attempt 2 replaces it]\nGood words {HOSTILE_SHOWN}\n" in screen_of(chat)

    chat.type("Go on\r")
    await chat.shows("Once upon")
    chat.process.send_signal(signal.SIGINT)
    await endless.requests[0].wait_for_disconnect()
    await at_prompt()
    assert "Once upon\n[stopped]" in screen_of(chat)
    chat.type("\x04")
    assert await chat.exit_status() == 0


@pytest.mark.extended
@pytest.mark.stack(authorize="tests.e2e.cli.app:authorize")
async def test_tail_by_key_and_by_gateway(stack, command):
    stack.model.on(HOSTILE, ["Doomed", Cut()], ToolCall("refund", {"order": "A"}, id="a"), "Done.")
    client = await stack.client("watched", headers={"Authorization": "Bearer ada"})
    live = command("tail", "watched", env=stack.env)
    stranger = command("tail", "watched", "--url", stack.gateway.url)
    await live.shows("Watching")
    run_id = await client.send(HOSTILE)
    await client.wait(run_id)
    await client.approve("a")
    await live.shows(f"run {run_id} complete")
    late = command("tail", "watched", "--url", stack.gateway.url, "-H", "Authorization: Bearer ada")
    await late.shows("Watching")

    for tail in (live, late):
        statuses = re.findall(rf"run {run_id} (\w+)", tail.output)
        assert statuses == ["started", "suspended", "resumed", "complete"]
        assert f"started {HOSTILE_SHOWN}" in tail.output
        assert "attempt 1 superseded" in tail.output
        assert "attempt 2 complete" in tail.output
        assert "ms: Done." in tail.output
        tail.process.send_signal(signal.SIGINT)
        assert await tail.exit_status() == 0
    assert await stranger.exit_status() == 1
    assert stranger.output.startswith("Error: ")
