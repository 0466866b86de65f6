"""Storage for `TranscriptChannel`, which keeps each message once and a pointer in the checkpoint.

That channel is in beta, and the types that a saver exchanges with it have no public names yet.
They are looked up only here, and only when used, so no other graph depends on them.
"""

from typing import Any

from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde import types
from langgraph.checkpoint.serde.base import SerializerProtocol

from stepwire_temporal.adapters.langgraph.driver.tables import (
    TRANSCRIPT_ENTRIES,
    TRANSCRIPTS,
    Place,
    Tables,
)


def write(tables: Tables, serde: SerializerProtocol, place: Place, value: Any) -> Any:
    """Store the entries that a channel's value adds, if any. Returns what the checkpoint keeps."""
    if not isinstance(value, getattr(types, "_TranscriptWrite", ())):
        return value
    added: Any = value
    transcript = added.transcript_id
    if any(tables.get(place, TRANSCRIPT_ENTRIES, (transcript, e.seq)) for e in added.entries):
        raise TranscriptConflictError(f"Another branch has added to the transcript {transcript}.")
    if (transcript,) not in tables.rows(place, TRANSCRIPTS):
        fork = added.parent_transcript_id and (added.parent_transcript_id, added.fork_seq)
        tables.put(place, TRANSCRIPTS, (transcript,), fork)
    for entry in added.entries:
        row = (entry.message_id, serde.dumps_typed(entry.value))
        tables.put(place, TRANSCRIPT_ENTRIES, (transcript, entry.seq), row)
    return types._TranscriptRef(transcript, added.head)


def read(tables: Tables, serde: SerializerProtocol, place: Place, pointer: Any) -> Any:
    """The entries up to a pointer, with those that its transcript shares with its ancestors."""
    transcript, entries = pointer.transcript_id, []
    for seq in range(pointer.head, 0, -1):
        while (fork := tables.get(place, TRANSCRIPTS, (transcript,))) and seq <= fork[1]:
            transcript = fork[0]
        message_id, message = tables.get(place, TRANSCRIPT_ENTRIES, (transcript, seq))
        entries.append(types._TranscriptEntry(seq, message_id, serde.loads_typed(message)))
    following = tables.get(place, TRANSCRIPT_ENTRIES, (pointer.transcript_id, pointer.head + 1))
    return types._Transcript(pointer.transcript_id, entries[::-1], following is not None)
