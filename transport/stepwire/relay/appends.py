"""The short way for the commonest write: more text from the agent, for one of its open streams.

It gives the record that `PendingCommit` would. Whatever is at all unusual is left to that.
"""

from typing import NamedTuple

import orjson

from stepwire.fold.state import State
from stepwire.relay.limits import MAX_STREAM_BYTES
from stepwire.relay.records import Clock, LogTail, PublishRecord, StoredMessage, position_text
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

_APPEND, _UPDATE = Action.APPEND.value, Action.UPDATE.value


class AgentAppend(NamedTuple):
    """An append from a connection that is the agent's on every channel. Nothing else is checked."""

    connection: str
    serial: str
    text: str


def plain_append(
    append: AgentAppend, tail: LogTail, state: State, clock: Clock
) -> tuple[PublishRecord, StoredMessage] | None:
    """Its record and the grown message, if it is sure to count and to need nothing else stored."""
    target = tail.open.get(append.serial)
    if target is None or append.serial not in state.streams or tail.is_due_to_settle:
        return None
    try:
        size = len(orjson.dumps(append.text)) - len('""')
    except orjson.JSONEncodeError:
        return None
    known = target.message
    if size > MAX_PUBLISH_BYTES or target.size + size > MAX_STREAM_BYTES or "encoding" in known:
        return None
    position = clock.after(tail.head)
    version = {
        "serial": f"{position_text(position)}:000",
        "timestamp": position // 1000,
        "clientId": AGENT_ID,
    }
    change = {**known, "action": _APPEND, "version": version, "data": append.text}
    whole = {**change, "action": _UPDATE, "data": known.get("data", "") + append.text}
    record = PublishRecord(position, tail.head, [change], append.connection, (), False)
    return record, StoredMessage(whole, target.cut, target.size + size)
