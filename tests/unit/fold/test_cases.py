"""The shared cases, in both languages.

A case lists `deliveries` in Ably's JSON form. Each has its `verdict` (`count`, `ignore`, `refuse`,
or `repeat` for a version already applied) and, if refused, some words of the reason in `because`.
`expect` has the `messages` and `runs` on show afterwards, and may have the messages' `keys`,
and in `notTaken` the questions that no model reads. A `prompt` has what the last run's model reads.
Only Python gives reasons and prompts.
"""

import json

import pytest

from tests.support import DATA
from tests.unit.fold.folds import kinds, prompt_of

CASES = {
    f"{path.stem}: {case['about']}": case
    for path in sorted((DATA / "cases").glob("*.json"))
    for case in json.loads(path.read_text(encoding="utf-8"))
}
REFUSALS = {
    name: case
    for name, case in CASES.items()
    if any(delivery["verdict"] == "refuse" for delivery in case["deliveries"])
}
PROMPTS = {name: case for name, case in CASES.items() if "prompt" in case}


def test_the_cases_are_present():
    assert len(CASES) >= 40


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(language, case):
    deliveries = case["deliveries"]
    summary = language.fold(deliveries)

    assert kinds(summary) == [delivery["verdict"] for delivery in deliveries]
    assert {name: summary[name] for name in case["expect"]} == case["expect"]


@pytest.mark.parametrize("case", REFUSALS.values(), ids=list(REFUSALS))
def test_a_refusal_says_why(python, case):
    deliveries = case["deliveries"]

    for delivery, verdict in zip(deliveries, python.fold(deliveries)["verdicts"], strict=True):
        if delivery["verdict"] == "refuse":
            assert delivery["because"] in verdict["reason"]


@pytest.mark.parametrize("case", PROMPTS.values(), ids=list(PROMPTS))
def test_prompt(case):
    assert prompt_of(case["deliveries"]) == case["prompt"]
