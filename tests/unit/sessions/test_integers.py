"""A tool's input is read alike in Python and JavaScript, however it is written and cut up."""

import json
from datetime import UTC, datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, SecretStr

from stepwire.sessions.agent.outbox import Stream
from stepwire.sessions.agent.writer import ChunkWriter
from stepwire.wire.events import Output
from stepwire.wire.values import quote_integers, restore_integers
from stepwire_temporal import tool
from stepwire_temporal.cli.terminal import exact_json

BIG = 2**53 + 1


@pytest.mark.parametrize(
    ("value", "in_javascript"),
    [
        ([2**53 - 1, 2**53, -BIG], [2**53 - 1, str(2**53), str(-BIG)]),
        ({str(BIG): [str(BIG), BIG]}, {str(BIG): [str(BIG), str(BIG)]}),
        ([f'\\" {BIG} \\', 2**64 - 1], [f'\\" {BIG} \\', str(2**64 - 1)]),
        ([0.1234567890123456, 1e300], [0.1234567890123456, 1e300]),
    ],
)
def test_quoting_can_be_undone(value, in_javascript):
    quoted, header = quote_integers(json.dumps(value))

    assert json.loads(quoted) == in_javascript
    assert json.loads(restore_integers(quoted, header)) == value


def test_an_integer_that_python_would_round_is_shown_rounded():
    assert json.loads(quote_integers(f"[{10**30 + 1}]")[0]) == [1e30]


class Appends:
    """Records what a stream is given. It cannot replace any, as the stock client cannot."""

    def __init__(self):
        self.text = ""

    def publish(self, output):
        pass

    def open(self, output):
        return Stream(output)

    def append(self, stream, text):
        self.text += text

    def close(self, stream, status, codec):
        self.codec = codec


@pytest.mark.parametrize("size", [1, 2, 7, 18, 100])
def test_a_streamed_input_only_grows(size):
    text = f'{{"a": [-1, 20], "b": -{BIG}, "c": "{BIG}"}}'
    sent, call = Appends(), {"toolCallId": "c", "toolName": "t"}
    writer = ChunkWriter(sent, lambda _: (Output(run_id="r", message_id="m"), False))

    for at in range(0, len(text), size):
        writer.write({"type": "tool-input-delta", **call, "inputTextDelta": text[at : at + size]})
    assert text.startswith(sent.text)
    assert size > 18 or "20]" in sent.text
    writer.write({"type": "tool-input-available", **call, "input": json.loads(text)})

    assert json.loads(sent.text)["b"] == str(-BIG)
    assert restore_integers(sent.text, sent.codec) == text


@tool(approval=True)
def book(
    seats: int = 1,
    at: datetime | None = None,
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)] = 0,
    pin: SecretStr | None = None,
) -> None: ...


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ({"seats": "1_000"}, {"seats": 1000}),
        ({"seats": True}, {"seats": 1}),
        ({"at": 86400}, {"at": datetime(1970, 1, 2, tzinfo=UTC).strftime("%FT%TZ")}),
        ({"cents": 5, "pin": "1234", "seats": "2"}, {"cents": 5, "pin": "1234", "seats": 2}),
    ],
)
def test_an_approval_shows_arguments_as_the_tool_reads_them(written, shown):
    assert json.dumps(book.validate(written)) == json.dumps(shown)


def test_the_terminal_hides_no_character_of_an_input():
    hidden = "\x7f\x85\xa0\xad\u200b\u200f\u2028\u202e\u3164\ufe0f\U000e0041\U000e0100"
    assert exact_json(f"å{hidden} 日") == f'"å{json.dumps(hidden)[1:-1]} 日"'
