import asyncio
import itertools
import json

import pytest

from stepwire_temporal.models.connections import pool
from stepwire_temporal.testing.model import (
    Cut,
    EndEarly,
    Finish,
    Gate,
    Hang,
    Raw,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)
from tests.integration.model.support import (
    OPENAI,
    QUESTION,
    ask,
    both_formats,
    delta,
    of,
    stream_reply,
    text_of,
)


@both_formats
async def test_a_reply_becomes_ordered_parts(scripted, name):
    scripted.on("hi", [Reasoning("Hm."), "Let me look.", ToolCall("weather", {"city": "Oslo"})])
    chunks = await ask(name)
    assert [kind for kind, _ in itertools.groupby(chunk["type"] for chunk in chunks)] == [
        "start-step",
        *("reasoning-start", "reasoning-delta", "reasoning-end"),
        *("text-start", "text-delta", "text-end"),
        *("tool-input-start", "tool-input-delta", "tool-input-available"),
        *("finish-step", "finish"),
    ]
    assert text_of(chunks) == "Let me look."
    assert chunks[-1]["finishReason"] == "tool-calls"


async def test_the_request_holds_the_tools_and_options(scripted):
    await ask(options={"temperature": 0.25})
    [request] = scripted.requests
    assert request.body["temperature"] == 0.25
    assert request.body["stream_options"] == {"include_usage": True}
    assert request.body["tools"][0]["function"]["description"] == "Today's weather."
    assert "no-log" not in request.body


async def test_a_token_is_passed_on_before_the_next_one_is_sent(scripted):
    gate = Gate()
    scripted.on("hi", ["One", gate, " two"])
    stream = stream_reply(OPENAI, QUESTION, [])
    assert text_of([await anext(stream) for _ in range(3)]) == "One"
    gate.open()
    assert text_of([chunk async for chunk in stream]) == " two"


async def test_an_empty_reply_is_a_whole_step(scripted):
    scripted.on("hi", Finish())
    assert [chunk["type"] for chunk in await ask()] == ["start-step", "finish-step", "finish"]


@both_formats
@pytest.mark.parametrize(
    "pieces",
    [["a\ud83d", "\ude00"], ["\u2028", "\x85", "\r\n", "\0"], ["again"] * 150, ["<s>", "None"]],
    ids=["split surrogates", "line separators", "repetition", "special tokens"],
)
async def test_deltas_arrive_untouched(scripted, name, pieces):
    scripted.on("hi", Text(pieces))
    assert [chunk["delta"] for chunk in of("text-delta", await ask(name))] == pieces


async def test_events_may_be_split_at_any_byte(scripted):
    event = json.dumps({"choices": [{"delta": {"content": "é😀\u2028"}}]}, ensure_ascii=False)
    body = f": ping\r\n\r\nevent: chunk\r\ndata:{event}\r\n\r\n".encode()
    scripted.on("hi", [Raw(bytes([byte])) for byte in body])
    assert text_of(await ask()) == "é😀\u2028"


@pytest.mark.parametrize(
    "moves",
    [
        ["Hello", Usage(7, 2), Finish()],
        ["Hello", Finish(), Usage(7, 2)],
        [Usage(7, 0), "Hello", Usage(7, 1), Finish(), Usage(7, 2), Usage(7, 2)],
        [Raw({"choices": []}), Raw({"choices": None}), Raw({}), "Hello", Usage(7, 2)],
    ],
    ids=["before the finish", "after it", "running totals", "among empty chunks"],
)
async def test_usage_is_counted_once(scripted, moves):
    scripted.on("hi", moves)
    assert [chunk["usage"] for chunk in of("finish-step", await ask())] == [
        {"inputTokens": 7, "outputTokens": 2, "totalTokens": 9}
    ]


@both_formats
async def test_usage_is_never_made_up(scripted, name):
    assert of("finish-step", await ask(name)) == [{"type": "finish-step"}]


@both_formats
@pytest.mark.parametrize(
    ("given", "reason"),
    [("stop", "stop"), ("length", "length"), ("content_filter", "content-filter")],
)
async def test_finish_reasons(scripted, name, given, reason):
    scripted.on("hi", ["Hello", Finish(given)])
    assert (await ask(name))[-1] == {"type": "finish", "finishReason": reason}


@pytest.mark.parametrize(
    "ending", [[Cut()], [EndEarly()], [Raw(b"data: [DONE]\n\n"), Hang()], [Hang()]]
)
async def test_a_fault_after_the_finish_reason_loses_nothing(scripted, ending, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.models.formats._USAGE_WAIT", 0.1)
    scripted.on("hi", ["Hello", Finish(), *ending])
    assert (await ask())[-1] == {"type": "finish", "finishReason": "stop"}


async def test_a_refusal_is_shown_as_text(scripted):
    scripted.on("hi", delta(refusal="I cannot."))
    assert text_of(await ask()) == "I cannot."


@both_formats
async def test_calls_share_a_connection(scripted, name):
    for _ in range(3):
        await ask(name)
    assert len({request.connection for request in scripted.requests}) == 1


@both_formats
@pytest.mark.parametrize("how", ["close", "cancel", "cancel before the headers"])
async def test_stopping_closes_the_socket_and_leaks_no_task(scripted, name, how):
    pool()  # whose one task lasts as long as the loop
    before = asyncio.all_tasks()
    script = scripted.on("hi", Hang() if "headers" in how else ["One", Hang()])
    for number in range(1, 18):
        stream = stream_reply(name, QUESTION, [])
        if "headers" not in how:
            assert text_of([await anext(stream) for _ in range(3)]) == "One"
        if how == "close":
            await stream.aclose()
        else:
            reading = asyncio.ensure_future(anext(stream))
            await script.wait_for_request(number)
            reading.cancel()
            with pytest.raises(asyncio.CancelledError):
                await reading
        await script.requests[-1].wait_for_disconnect(timeout=5)
    assert len(script.requests) == 17
    if others := asyncio.all_tasks() - before:
        _, leaked = await asyncio.wait(others, timeout=5)
        assert not leaked
