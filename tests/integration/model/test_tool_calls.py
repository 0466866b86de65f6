import json
import re

import pytest

from stepwire_temporal.testing.model import Finish, HalfToolCall, ToolCall
from tests.integration.model.support import ask, both_formats, delta, of

OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'


def piece(index=None, id=None, name=None, arguments=None, **extra):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **extra}
    return delta(tool_calls=[{key: value for key, value in call.items() if value is not None}])


def streamed_input(chunks, call):
    deltas = [c for c in of("tool-input-delta", chunks) if c["toolCallId"] == call["toolCallId"]]
    return "".join(chunk["inputTextDelta"] for chunk in deltas)


def two_calls(opening, rest):
    """Both calls in three deltas each, labelled with the (index, id) that the functions give."""
    return [
        move
        for number, text in enumerate([OSLO, ROME])
        for move in (
            piece(*opening(number), "weather", ""),
            piece(*rest(number), None, text[:5]),
            piece(*rest(number), None, text[5:]),
        )
    ]


LABELLINGS = {
    "repeated index": two_calls(lambda n: (0, f"id{n}"), lambda n: (0, None)),
    "missing index": two_calls(lambda n: (None, f"id{n}"), lambda n: (None, None)),
    "index from 3": two_calls(lambda n: (n + 3, f"id{n}"), lambda n: (n + 3, None)),
    "index shifts": two_calls(lambda n: (n, f"id{n}"), lambda n: (n + 1, None)),
    "index only at first": two_calls(lambda n: (n, f"id{n}"), lambda n: (0, None)),
    "no id": two_calls(lambda n: (n, None), lambda n: (n, None)),
    "no id, repeated index": two_calls(lambda n: (0, None), lambda n: (0, None)),
    "no id, no index": two_calls(lambda n: (None, None), lambda n: (None, None)),
    "one id for both": two_calls(lambda n: (n, "same"), lambda n: (n, "same")),
    "a new id each time": two_calls(lambda n: (n, f"id{n}"), lambda n: (n, f"other{n}")),
    "whole, with the same labels": [piece(0, "a", "weather", text) for text in (OSLO, ROME)],
    "arguments as an object": [
        piece(n, None, "weather", json.loads(text)) for n, text in enumerate([OSLO, ROME])
    ],
    "interleaved": [
        piece(0, "a", "weather", OSLO[:5]),
        piece(1, "b", "weather", ROME[:5]),
        piece(0, None, None, OSLO[5:]),
        piece(1, None, None, ROME[5:]),
    ],
    "interleaved by id": [
        piece(0, "a", "weather", OSLO[:5]),
        piece(0, "b", "weather", ROME[:5]),
        piece(0, "a", None, OSLO[5:]),
        piece(0, "b", None, ROME[5:]),
    ],
    "name in every delta": [
        piece(n, f"id{n}", "weather", part)
        for n, text in enumerate([OSLO, ROME])
        for part in (text[:5], text[5:], "")
    ],
    "name in pieces, or late": [
        piece(0, "a", "wea"),
        piece(0, None, "ther", OSLO),
        piece(1, "b", None, ROME[:5]),
        piece(1, None, "weather", ROME[5:]),
    ],
}


@pytest.mark.parametrize("labelling", LABELLINGS)
async def test_loosely_labelled_deltas_give_the_right_calls(scripted, labelling):
    scripted.on("hi", LABELLINGS[labelling])
    chunks = await ask()
    calls = of("tool-input-available", chunks)
    assert [call["input"] for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert [streamed_input(chunks, call) for call in calls] == [OSLO, ROME]
    assert len({call["toolCallId"] for call in of("tool-input-start", chunks)}) == 2
    assert chunks[-1]["finishReason"] == "tool-calls"


async def test_ids_are_kept_only_if_fresh_and_portable(scripted):
    given = ["fine", "fine", "taken", "functions.locate:0", "x" * 41]
    scripted.on("hi", [ToolCall("locate", id=call_id) for call_id in given])
    first, *rest = [
        call["toolCallId"] for call in of("tool-input-available", await ask(taken_ids={"taken"}))
    ]
    assert first == "fine"
    assert len(set(rest)) == 4
    assert all(re.fullmatch(r"\w{9}", call_id) for call_id in rest)


@both_formats
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (ToolCall("refund", '{"order": '), "not valid JSON"),
        (ToolCall("refund", '{"order": NaN}'), "not valid JSON"),
        (ToolCall("refund", {"order": 10**30}), "64-bit"),
        (ToolCall("refund", "[" * 5000), "not valid JSON"),
        (ToolCall("refund", "[1]"), "must be a JSON object"),
        (ToolCall("refund", {"order": "first"}), "order: Input should be a valid integer"),
        (ToolCall("refund", ""), "order: Field required"),
        (ToolCall("shop.refund", {}), "no tool named 'shop.refund'. The tools are: weather,"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model(scripted, name, call, complaint):
    scripted.on("hi", [call, ToolCall("weather", OSLO)])
    chunks = await ask(name)
    [error] = of("tool-input-error", chunks)
    assert complaint in error["errorText"]
    assert re.fullmatch(r"\w+", error["toolName"])
    assert [good["toolName"] for good in of("tool-input-available", chunks)] == ["weather"]
    assert not of("tool-approval-request", chunks)


@both_formats
async def test_no_call_of_a_truncated_reply_runs(scripted, name):
    scripted.on("hi", [ToolCall("locate"), HalfToolCall("weather", OSLO), Finish("length")])
    chunks = await ask(name)
    assert ["token limit" in c["errorText"] for c in of("tool-input-error", chunks)] == [True] * 2
    assert not of("tool-input-available", chunks)
    assert chunks[-1]["finishReason"] == "length"


@both_formats
async def test_approval_and_browser_tools_are_marked(scripted, name):
    scripted.on("hi", [ToolCall("refund", {"order": 1}, id="r"), ToolCall("locate", "", id="l")])
    chunks = await ask(name)
    assert [request["toolCallId"] for request in of("tool-approval-request", chunks)] == ["r"]
    for kind in ("tool-input-start", "tool-input-available"):
        assert [chunk.get("clientExecuted") for chunk in of(kind, chunks)] == [None, True]
    assert streamed_input(chunks, {"toolCallId": "l"}) == "{}"


async def test_a_surrogate_pair_may_be_split_between_deltas(scripted):
    scripted.on(
        "hi", [piece(0, "a", "weather", '{"city": "\ud83d'), piece(0, arguments='\ude00"}')]
    )
    [call] = of("tool-input-available", await ask())
    assert call["input"] == {"city": "😀"}
