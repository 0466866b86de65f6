"""Our reader of server-sent events, against httpx2's."""

import httpx2
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire_temporal.models.sse import EventReader

LINES = ["", "", "data: é", "data:{}", "data:  x", "data", "event: ping", ": note", "id: 1", "x"]
ENDS = ["\n", "\r", "\r\n"]


@settings(derandomize=True, database=None, deadline=None)
@given(
    lines=st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(ENDS)), min_size=8),
    has_mark=st.booleans(),
    size=st.integers(1, 12),
)
def test_any_pieces_give_the_events_of_the_whole(lines, has_mark, size):
    text = "".join(line + end for line, end in lines) + ": the end\n"
    response = httpx2.Response(
        200,
        headers={"content-type": "text/event-stream"},
        content=text.encode(),
        request=httpx2.Request("GET", "http://127.0.0.1"),
    )
    expected = [(each.event, each.data.strip()) for each in httpx2.EventSource(response)]

    body, reader = text.encode("utf-8-sig" if has_mark else "utf-8"), EventReader()
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    events = [event for piece in pieces for event in reader.read(piece)]

    found = [(name.decode() or "message", data.decode()) for name, data in events if data]
    assert found == [(name, data) for name, data in expected if data]
