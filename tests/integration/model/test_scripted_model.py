import subprocess
import sys

import httpx
import pytest

from stepwire_temporal.testing.model import Cut, Gate, Hang, ScriptedModel
from tests.integration.model.support import QUESTION, ask, failure, text_of

CALL = {"role": "assistant", "tool_calls": [{"id": "a"}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "done"}


async def test_replies_are_served_in_turn_and_the_last_repeats(scripted):
    script = scripted.on("hi", "One", lambda request: f"You said {request.prompt}")
    other = [{"role": "user", "content": [{"type": "text", "text": "other"}]}]
    assert text_of(await ask(messages=other)) == "OK."
    assert [text_of(await ask()) for _ in range(3)] == ["One", "You said hi", "You said hi"]
    assert [request.prompt for request in scripted.requests] == ["other", "hi", "hi", "hi"]
    assert await script.wait_for_request(2) is scripted.requests[2]


@pytest.mark.parametrize(
    ("history", "complaint"),
    [
        ([CALL], "is not answered"),
        ([CALL, *QUESTION, RESULT], "is not answered"),
        ([CALL, RESULT, RESULT], "is answered twice"),
        ([RESULT], "was never made"),
        ([CALL, RESULT, CALL, RESULT], "Two tool calls"),
    ],
)
def test_an_invalid_history_gets_400(history, complaint):
    with ScriptedModel() as model:
        body = {"stream": True, "messages": [*QUESTION, *history]}
        response = httpx.post(f"{model.url}/chat/completions", json=body)
    assert response.status_code == 400
    assert model.refusals == [response.json()["error"]["message"]]
    assert complaint in model.refusals[0]


async def test_only_the_clients_hang_up_is_a_disconnect(scripted):
    script = scripted.on("hi", "Whole", ["Half", Cut()], ["Half", Hang()])
    await ask()
    await failure()
    await failure(options={"timeout": 0.2})
    await script.requests[2].wait_for_disconnect()
    assert [request.disconnected for request in script.requests] == [False, False, True]


async def test_a_wait_that_runs_out_says_what_for(scripted):
    with pytest.raises(TimeoutError, match="request 1 of 'hi'"):
        await scripted.on("hi", "Hello").wait_for_request(timeout=0.01)
    with pytest.raises(TimeoutError, match="reach the gate"):
        await Gate().reached(timeout=0.01)


async def test_mistakes_in_a_script_are_named(scripted):
    with pytest.raises(TypeError, match="not a move"):
        scripted.on("hi", ["Hello", Cut])
    with pytest.raises(TypeError, match="not a move"):
        scripted.on("hi", Cut)
    scripted.on("hi", lambda request: 1 / 0)
    error, _ = await failure()
    assert "ZeroDivisionError" in error.detail


def test_importing_loads_neither_litellm_nor_pytest():
    program = (
        "import sys, stepwire_temporal.models, stepwire_temporal.demo;"
        "print({'litellm', 'openai', 'pytest'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
