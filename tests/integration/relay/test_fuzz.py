"""Whatever a client sends, the relay answers in order, keeps serving, and stores nothing unfit."""

import json
import os
import uuid
from contextlib import ExitStack, suppress

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from websockets import ConnectionClosed
from websockets.sync.client import connect

from stepwire.relay.protocol import Op
from tests.integration.relay.support import KEY, TIMEOUT, question, run_event, stream

pytestmark = pytest.mark.extended

EXAMPLES = int(os.environ.get("STEPWIRE_FUZZ_EXAMPLES", "60"))
CHANNEL, SERIAL = "<channel>", "<serial>"

texts = st.text(st.characters(codec=None), max_size=6) | st.just("\ud83d")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=4)
junk = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(texts | st.integers(0, 9), inner, max_size=3)
    ),
    max_leaves=5,
)


def spoiled(sound, fields):
    """A sound object with up to two fields replaced."""
    changes = st.dictionaries(st.sampled_from(fields), junk, max_size=2)
    return st.builds(lambda base, changed: base | changed, sound, changes)


messages = spoiled(
    st.sampled_from(
        [
            {"data": "text", "id": "base:0"},
            {"data": "AA==", "encoding": "base64"},
            {"data": "{}", "encoding": "json"},
            *({"action": action, "serial": SERIAL, "data": "x"} for action in (1, 2, 5)),
            question(1),
            run_event("ai-run-start", 1),
            stream(1),
        ]
    ),
    ["action", "serial", "id", "name", "data", "encoding", "extras", "clientId", "version"],
)
publishes = st.fixed_dictionaries(
    {
        "action": st.just(15),
        "channel": st.just(CHANNEL),
        "messages": st.lists(messages, min_size=1, max_size=2),
    }
)
others = st.fixed_dictionaries(
    {"action": st.sampled_from([0, 10, 10, 12, 14, 17]), "channel": st.just(CHANNEL)},
    optional={"params": st.dictionaries(st.sampled_from(["rewind", "modes", "appendMode"]), junk)},
)
FRAME_FIELDS = ["action", "channel", "messages", "flags", "params", "channelSerial", "auth", "id"]
frames = st.one_of(publishes, spoiled(publishes | others, FRAME_FIELDS), st.binary(max_size=12))


class Peer:
    def __init__(self, stack, port, form):
        url = f"ws://127.0.0.1:{port}/?key={KEY}&format={form}"
        self.socket = stack.enter_context(connect(url, proxy=None, max_queue=None))
        self.binary = form == "msgpack"

    def send(self, frame):
        if isinstance(frame, bytes):
            self.socket.send(frame)
        elif self.binary:
            self.socket.send(msgpack.packb(frame, default=str, unicode_errors="surrogatepass"))
        else:
            self.socket.send(json.dumps(frame, default=repr))

    def until(self, is_last):
        received = []
        while not (received and is_last(received[-1])):
            raw = self.socket.recv(TIMEOUT)
            received.append(msgpack.unpackb(raw) if self.binary else json.loads(raw))
        return received


def filled_in(value, names):
    if isinstance(value, dict):
        return {key: filled_in(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [filled_in(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def publish(channel, number, data):
    return {"action": 15, "channel": channel, "msgSerial": number, "messages": [{"data": data}]}


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(form=st.sampled_from(["json", "msgpack"]), sent=st.lists(frames, min_size=1, max_size=6))
def test_any_frames(relay, form, sent):
    channel = uuid.uuid4().hex
    with ExitStack() as stack:
        viewers = [Peer(stack, relay.port, each) for each in ("json", "msgpack")]
        for viewer in viewers:
            viewer.send({"action": 10, "channel": channel})
            viewer.until(lambda frame: frame["action"] == Op.ATTACHED)
        sender = Peer(stack, relay.port, form)
        sender.send(publish(channel, 0, ""))
        [serial] = sender.until(lambda frame: frame["action"] == Op.ACK)[-1]["res"][0]["serials"]

        answers = []
        for number, frame in enumerate(sent, 1):
            if isinstance(frame, dict):
                frame = filled_in(frame, {CHANNEL: channel, SERIAL: serial}) | {"msgSerial": number}
            if isinstance(frame, dict) and frame["action"] == Op.CLOSE:
                break
            # One frame at a time: each ends in the next one's answer, or in a fatal error.
            sender.send(frame)
            with suppress(ConnectionClosed):
                sender.send({"action": 14, "msgSerial": 100})
            answers += sender.until(
                lambda frame: (
                    frame.get("msgSerial") == 100
                    or (frame["action"] == Op.ERROR and "channel" not in frame)
                )
            )
            if answers[-1]["action"] == Op.ERROR:
                break
        assert all(each["error"]["statusCode"] < 500 for each in answers if "error" in each)

        viewers[0].send(publish(channel, 0, "the end"))
        seen = [
            viewer.until(lambda frame: frame.get("messages", [{}])[0].get("data") == "the end")
            for viewer in viewers
        ]
        assert [f.get("channelSerial") for f in seen[0]] == [
            f.get("channelSerial") for f in seen[1]
        ]
