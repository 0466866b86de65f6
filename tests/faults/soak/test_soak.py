"""A very short soak, and proof that each of its checks can fail."""

import asyncio
from copy import copy, deepcopy
from dataclasses import replace

import pytest

from stepwire.wire.events import Answer, Cancel, RunEnd, RunStart, StepEnd, StepStart
from tests.apps.journal import Journal
from tests.faults.soak import checks, faults, turns
from tests.faults.soak.layouts import LAYOUTS
from tests.faults.soak.soak import APPS, Soak, deployed

pytestmark = pytest.mark.extended

QUICK_FAULTS = {
    "separate": [faults.kill_relay, faults.lose_acknowledgements, faults.cut_viewers],
    "replicas": [faults.kill_replica, faults.crash_database, faults.lose_acknowledgements],
}


async def short_soak(app, temporal, directory, layout="separate"):
    """Each kind of turn once, in a session of its own."""
    journal, remaining = Journal(directory), [*QUICK_FAULTS[layout]]

    async def each_fault_once(saboteur):
        # Endless faults this close together would let a slow machine finish no turn.
        if remaining:
            await remaining.pop()(saboteur)

    async with deployed(app, LAYOUTS[layout], journal, temporal=temporal) as deployment:
        soak = Soak(app, deployment, journal, 1, faults={each_fault_once: 1}, calm=1.5)
        return await soak.run([[turns.plain, kind] for kind in app.kinds], concurrency=6)


def assert_sound(report, app):
    assert report.faults
    assert (len(report.evidence), report.abandoned) == (len(app.kinds), [])
    assert report.violations() == {check.__name__: [] for check in checks.CHECKS}


@pytest.fixture(scope="module")
def report(stepwire_temporal_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("soak")
    return asyncio.run(short_soak(APPS["hooks"], stepwire_temporal_server, directory))


def test_a_short_soak_violates_nothing(report):
    assert_sound(report, APPS["hooks"])


@pytest.mark.parametrize("name", ["pydantic-ai", "openai-agents"])
async def test_nor_does_one_of_another_framework(stepwire_temporal_server, tmp_path, name):
    assert_sound(await short_soak(APPS[name], stepwire_temporal_server, tmp_path), APPS[name])


@pytest.mark.timeout(400)
async def test_nor_does_one_on_replicas(stepwire_temporal_server, tmp_path):
    report = await short_soak(APPS["hooks"], stepwire_temporal_server, tmp_path, "replicas")
    assert_sound(report, APPS["hooks"])


def first(evidence, kind):
    return next(event for event in evidence.log if isinstance(event, kind))


def a_viewer_misses_a_message(evidence):
    evidence.views["cut"]["messages"].pop()


def two_attempts_are_shown(evidence):
    evidence.shown(evidence.turns[0])["text"] *= 2


def a_finished_step_starts_again(evidence):
    end = next(e for e in evidence.log if isinstance(e, StepEnd) and e.reason == "complete")
    evidence.log.append(StepStart(run_id=end.run_id, step_id=end.step_id))


def a_step_runs_after_a_stop(evidence):
    evidence.log.insert(0, Cancel(run_id=evidence.turns[0].run_id, serial="0"))


def a_run_ends_twice(evidence):
    evidence.log.append(replace(first(evidence, RunEnd), reason="error"))


def an_input_gets_two_runs(evidence):
    evidence.log.append(replace(first(evidence, RunStart), run_id="another"))


def a_payment_has_no_approval(evidence):
    evidence.tool_runs.append({"turn": evidence.turns[0].prompt, "name": "pay", "key": "k"})


def a_result_has_no_call(evidence):
    request = evidence.turns[0].requests[0] = copy(evidence.turns[0].requests[0])
    request.body = {"messages": [*request.messages, {"role": "tool", "tool_call_id": "x"}]}


def a_browser_ends_a_run(evidence):
    first(evidence, RunEnd).sender = "anonymous~acrs"


def a_delivered_event_is_lost(evidence):
    evidence.log.remove(first(evidence, RunStart))


def an_mcp_call_is_repeated(evidence):
    evidence.tool_runs += [{"turn": evidence.turns[0].prompt, "name": "stamp"}] * 2


def a_refused_message_is_prompted(evidence):
    evidence.turns[0].is_rude = True


def forgetting(hook):
    def forget(evidence):
        evidence.hooks = [entry for entry in evidence.hooks if entry["hook"] != hook]

    return forget


def a_customer_approves(evidence):
    first(evidence, Answer).sender = f"customer of {evidence.session}~acrs"


def an_output_is_wrong(evidence):
    evidence.shown(evidence.turns[1])["output"]["priority"] = "BOGUS"


def on_end_gets_another_status(evidence):
    evidence.calls_of("on_end")[0]["status"] = "deleted"


def a_call_is_billed_at_two_prices(evidence):
    evidence.hooks.append(again := deepcopy(evidence.calls_of("on_usage")[0]))
    again["usage"]["input_tokens"] += 1


def a_hook_gets_anothers_claims(evidence):
    evidence.hooks[0]["claims"] = {"session": "another"}


DAMAGE = {
    a_viewer_misses_a_message: checks.one_truth,
    two_attempts_are_shown: checks.retries_leave_nothing,
    a_finished_step_starts_again: checks.retries_leave_nothing,
    a_step_runs_after_a_stop: checks.stop_always_stops,
    a_run_ends_twice: checks.every_run_ends,
    an_input_gets_two_runs: checks.decided_once,
    a_payment_has_no_approval: checks.decided_once,
    a_result_has_no_call: checks.prompts_are_valid,
    a_browser_ends_a_run: checks.only_the_agent_speaks,
    a_delivered_event_is_lost: checks.acknowledged_is_stored,
    an_mcp_call_is_repeated: checks.decided_once,
    a_refused_message_is_prompted: checks.refused_means_unread,
    forgetting("on_input"): checks.refused_means_unread,
    a_customer_approves: checks.only_a_manager_decides,
    an_output_is_wrong: checks.outputs_are_valid,
    forgetting("on_end"): checks.hooks_miss_nothing,
    forgetting("on_suspend"): checks.hooks_miss_nothing,
    forgetting("on_usage"): checks.hooks_miss_nothing,
    on_end_gets_another_status: checks.hooks_tell_the_truth,
    a_call_is_billed_at_two_prices: checks.hooks_tell_the_truth,
    a_hook_gets_anothers_claims: checks.hooks_tell_the_truth,
}


def test_each_check_can_fail(report):
    sound = next(each for each in report.evidence if each.turns[1].needs_manager)
    requests = {id(request): request for turn in sound.turns for request in turn.requests}

    for damage, check in DAMAGE.items():
        evidence = deepcopy(sound, dict(requests))  # a request holds a lock, so it is shared
        damage(evidence)
        assert list(check(evidence)), damage.__name__
    assert set(DAMAGE.values()) == set(checks.CHECKS)
