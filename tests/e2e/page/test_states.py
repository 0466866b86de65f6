"""The page says only what is so of each call, attempt and run, and offers what is allowed."""

import re
import time

import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Finish, Gate, Hang, HttpError, ToolCall

pytestmark = pytest.mark.asyncio(loop_scope="session")


def attempts_at(tab, label):
    return tab.attempts.filter(has=tab.page.locator(".step-name", has_text=label))


async def go_offline(tab):
    await tab.page.context.set_offline(True)
    await expect(tab.connection).to_have_text("Reconnecting")


@pytest.mark.extended
async def test_only_a_call_that_has_begun_runs_or_may_have_taken_effect(tab, model, tmp_path):
    (file := tmp_path / "never").touch()
    slow = ToolCall("wait_for_file", {"path": str(file)})
    child = ToolCall("ask_helper", {"task": "Take for ever"})
    model.on("At once", [ToolCall("refund", {"order": "A1"}), ToolCall("pick_colour"), slow, child])
    model.on("Take for ever", Hang())
    statuses = tab.replies.locator(".status")

    await tab.say("At once")
    await expect(statuses).to_have_text(["Will ask first", "Pending", "Running", "Working"])
    await tab.button("Stop").click()

    await expect(statuses).to_have_text(["Not run", "Not run", "Stopped", "Stopped"])
    await expect(tab.replies.get_by_text("may have taken effect")).to_have_count(1)
    await expect(tab.tool("wait_for_file")).to_contain_text("may have taken effect")


@pytest.mark.extended
async def test_the_timeline_has_the_attempts_that_ran_each_with_its_reason(tab, model):
    model.on("Go wrong", ToolCall("jam"), ToolCall("stall"), HttpError(401))
    await tab.say("Go wrong")
    await tab.button("Approve").click()
    await tab.runs_are("Failed")

    jams = attempts_at(tab, "jam")
    await expect(jams.locator(".outcome")).to_have_text(["failed", "failed"])
    await expect(jams.locator(".reason")).to_contain_text(["(KeyError)", "(KeyError)"])
    await expect(tab.page.locator("body")).not_to_contain_text("a secret")
    await expect(attempts_at(tab, "stall")).to_have_text([re.compile("failed.*times out")])
    models = attempts_at(tab, "model")
    await expect(models.locator(".outcome")).to_have_text(["", "", "failed"])
    await expect(models.last).to_contain_text("HTTP 401")
    await expect(tab.attempts).to_have_count(6)
    await expect(tab.replies.locator(".status")).to_have_text(["Failed", "Failed"])
    await expect(tab.button("Try again")).to_be_visible()


@pytest.mark.extended
async def test_a_role_decides_and_whoever_comes_second_is_told(tab, open_tab, model):
    model.on("Forgive the debt", ToolCall("write_off"), "Forgiven.")
    await tab.say("Forgive the debt")
    ada = await open_tab(joining=tab, user="ada::manager")
    bo = await open_tab(joining=tab, user="bo::manager")
    await tab.runs_are("Waiting for approval")
    await bo.runs_are("Waiting for you")

    await go_offline(bo)
    await bo.button("Deny").click()
    await expect(bo.tool("write_off")).to_contain_text("will be sent when the connection is back")
    await ada.button("Approve").click()
    await tab.shows("Forgiven.")
    await bo.page.context.set_offline(False)

    await expect(bo.alert).to_have_text(
        "Your denial came too late: the call had been approved by ada."
    )
    await expect(ada.tool("write_off")).to_contain_text("Approved by you")
    await expect(ada.alert).to_be_hidden()
    await tab.reload()
    await expect(tab.tool("write_off")).to_contain_text("Approved by ada")


@pytest.mark.extended
async def test_a_request_that_nobody_decided_is_not_shown_as_denied(tab, model):
    model.on("Ask twice", [ToolCall("refund", {"order": "A1"}), ToolCall("pick_colour")])
    await tab.say("Ask twice")
    await tab.runs_are("Waiting for you")

    await tab.button("Stop with findings").click()
    await tab.button("Stop and sum up").click()

    await tab.runs_are("Stopped")
    await expect(tab.replies.locator(".status")).to_have_text(["Not run", "Not answered"])


@pytest.mark.extended
async def test_a_reader_is_offered_nothing(tab, open_tab, model):
    calls = [ToolCall("refund", {"order": "A1"}), ToolCall("pick_colour")]
    model.on("Watch me", HttpError(400), calls)
    await tab.say("Watch me")
    reader = await open_tab(joining=tab, user="cy:read")
    controls = reader.page.locator(".run-footer, .reply").get_by_role("button")

    await reader.runs_are("Failed")
    await expect(controls).to_have_count(1)
    await expect(controls).to_have_accessible_name("Copy reply")

    await tab.button("Try again").click()
    await reader.runs_are("Waiting for approval")
    await expect(controls).to_have_count(0)


async def test_a_reply_that_the_model_did_not_finish_says_why(tab, model):
    model.on("At length", ["The first half", Finish("length")])
    model.on("Go on from where you stopped.", ["The sec", Finish("content_filter")])

    await tab.say("At length")
    await tab.runs_are("Cut off")
    await expect(tab.scroller).to_contain_text("reached its output limit")
    await tab.button("Continue").click()

    await tab.runs_are("Cut off", "Blocked")
    await expect(tab.scroller).to_contain_text("content filter stopped the reply")
    await expect(tab.page.get_by_role("status", name="Progress")).to_contain_text("Blocked")
    await expect(tab.button("Continue")).to_be_hidden()


@pytest.mark.extended
async def test_a_graph_has_only_its_own_controls_and_may_say_nothing(graph_url, tab):
    await tab.visit(graph_url)
    await tab.say("Knock")
    await tab.runs_are("Waiting for you")
    await expect(tab.button("Stop with findings")).to_be_hidden()
    await expect(tab.tool("open_door").locator(".status")).to_have_text("Paused")

    await tab.tool("interrupt").get_by_role("textbox").fill("Ada")
    await tab.tool("interrupt").get_by_role("textbox").press("Enter")
    await tab.shows("Hello, Ada.")
    await expect(tab.tool("open_door").locator(".status")).to_have_text("Done")
    await tab.say("Say nothing")

    await tab.runs_are("Done", "No reply")


async def test_a_rejected_message_says_why_and_is_no_failure(tab):
    await tab.say("Something rude")

    await expect(tab.scroller).to_contain_text("Please keep it civil.")
    await expect(tab.page.locator(".run-summary .status")).to_have_text("Not taken")
    await tab.runs_are()


async def test_stop_leaves_another_persons_queued_question(tab, open_tab, model):
    second = Gate()
    model.on("Mine first", ["Going on", Hang()])
    model.on("Then mine", ["Your turn", second])
    await tab.say("Mine first")
    await tab.shows("Going on")
    bo = await open_tab(joining=tab, user="bo")
    await bo.say("Then mine")
    await bo.say("And one more")
    await tab.runs_are("Working", "Queued", "Queued")

    await go_offline(tab)
    await tab.button("Stop").dblclick()
    await expect(tab.page.get_by_text("Stop will be sent when the connection")).to_be_visible()
    await tab.page.context.set_offline(False)

    await bo.runs_are("Stopped", "Working", "Queued")
    await bo.button("Take out of the queue").click()
    await expect(tab.scroller).to_contain_text("It was stopped before it began.")
    second.open()
    await tab.runs_are("Stopped", "Done", "Stopped")


@pytest.mark.extended
async def test_a_browser_whose_clock_is_fast_shows_a_runs_true_age(tab, model):
    model.on("How old", ["New", Hang()])
    await tab.page.clock.set_system_time(time.time() + 3000)
    await tab.reload()

    await tab.say("How old")
    await tab.shows("New")

    await expect(tab.page.locator(".run-summary .duration")).to_have_text(re.compile(r"^\d\.\d s"))
    await tab.button("Stop").click()
    await tab.runs_are("Stopped")


@pytest.mark.extended
async def test_a_calls_question_is_on_its_card_and_enter_answers_it(tab, model):
    model.on("Pay me", ToolCall("choose_account"), "Paid.")
    await tab.say("Pay me")
    card = tab.tool("choose_account")
    await expect(card.locator(".status")).to_have_text("Needs an answer")
    await expect(tab.replies.get_by_text("To which account?")).to_have_text("To which account?")

    await card.get_by_role("textbox").press("Enter")
    await card.get_by_role("textbox").fill("savings")
    await card.get_by_role("textbox").press("Enter")

    await tab.shows("Paid.")
    await expect(card.get_by_role("definition")).to_have_text(["chose savings"])
    await expect(card.locator(".status")).to_have_text("Done")
