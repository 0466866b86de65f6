"""The ledger and the channel's tail fold to what the whole channel does, wherever they meet."""

import orjson

from stepwire.sessions.feeds.buffer import FoldBuffer
from stepwire.wire.message import Message
from tests.integration.ledger.support import fold
from tests.unit.fold.channel import history
from tests.unit.fold.histories import RandomChannel


def picture(conversation):
    runs = {
        run_id: (run.status, run.messages, [[t.status for t in s] for s in run.steps.values()])
        for run_id, run in conversation.runs_by_id.items()
    }
    return conversation.messages, runs, conversation.state.runs, conversation.state.served


def test_saving_at_any_moment_changes_nothing():
    for seed in range(40):
        live = RandomChannel(seed).live
        stored = [Message.from_ably(raw) for raw in history(live)]
        expected = picture(fold(map(Message.from_ably, live)))
        buffer, saved = FoldBuffer(keeps_unsaved=True), []
        for moment, raw in enumerate(live):
            buffer.apply(Message.from_ably(raw))
            if not (entries := buffer.settled()):
                continue
            saved += [
                Message.from_ably(orjson.loads(orjson.dumps(entry.message.to_ably())))
                for entry in entries
            ]
            buffer.mark_saved(saved[-1].serial)
            if moment % 4 == 0:
                tail = [message for message in stored if message.serial > saved[-1].serial]
                assert picture(fold([*saved, *tail])) == expected, (seed, moment)
        assert len(saved) > 10
