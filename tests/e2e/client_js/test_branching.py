"""Seeded edits, regenerations, retries, queues, refusals and empty replies, through each client."""

import itertools
import random
from dataclasses import dataclass

import pytest

from stepwire import ClientSession, GatewayError
from stepwire_temporal.testing.model import Gate, HttpError
from tests.e2e.client_js.driver import ClientError
from tests.support import eventually, said, texts
from tests.support import texts as texts_in

pytestmark = pytest.mark.asyncio(loop_scope="module")

OVER_QUOTA = {"x-turn-down": "chat 999 429 60"}


class PythonUser:
    def __init__(self, stack, session):
        self._stack, self._session = stack, session
        self.name, self.cancel, self.retry = session.name, session.cancel, session.retry
        self.send = session.send

    async def send_refused(self, text):
        url = self._stack.gateway.url
        async with ClientSession(self.name, gateway=url, headers=OVER_QUOTA) as other_tab:
            with pytest.raises(GatewayError, match="429"):
                await other_tab.send(text)

    async def edit(self, old, new):
        return await self._session.edit(self._id_of(old), new)

    async def regenerate(self, reply, run_id):
        return await self._session.regenerate(self._id_of(reply) if reply else run_id)

    async def sees(self, expected, not_taken, last_run):
        session = self._session
        await session.wait(last_run)
        await eventually(lambda: texts(session) == expected, timeout=10)
        reasons = dict.fromkeys(map(self._id_of, not_taken), "refused")
        await eventually(lambda: session.not_taken == reasons, timeout=10)

    def _id_of(self, text):
        return self._session.messages[texts(self._session).index(text)]["id"]


class TypeScriptUser:
    def __init__(self, client):
        self._client, self.cancel = client, client.cancel

    async def send(self, text):
        return (await self._client.send(text))["runId"]

    async def send_refused(self, text):
        await self._client.setHeaders(OVER_QUOTA)
        with pytest.raises(ClientError, match="Not now"):
            await self._client.send(text)
        await self._client.setHeaders({})

    async def edit(self, old, new):
        return (await self._client.edit(await self._key_of(old), new))["runId"]

    async def regenerate(self, reply, run_id):
        key = await self._key_of(reply) if reply else run_id
        return (await self._client.regenerate(key))["runId"]

    async def retry(self, run_id):
        return (await self._client.retry(run_id))["runId"]

    async def sees(self, expected, not_taken, last_run):
        def is_right(state):
            shown = zip(texts_in(state), state["messages"], strict=True)
            refused = [text for text, each in shown if each.get("notTaken") == "refused"]
            is_over = not state["busy"] and last_run in [run["id"] for run in state["runs"]]
            return is_over and (texts_in(state), refused) == (expected, not_taken)

        await self._client.until(is_right)

    async def _key_of(self, text):
        state = await self._client.state()
        return state["messages"][texts_in(state).index(text)]["key"]


@dataclass
class Turn:
    question: str
    reply: str | None = None
    run_id: str | None = None
    """None if it was refused."""


class Chat:
    """Makes each move through a client, and on a plain list of the turns that should result."""

    def __init__(self, user, model, seed):
        self.user, self.model, self.random = user, model, random.Random(seed)
        self.turns = []
        self._texts = (f"text {number}" for number in itertools.count())

    async def check(self):
        taken = [turn for turn in self.turns if turn.run_id]
        refused = [turn.question for turn in self.turns if not turn.run_id]
        await self.user.sees(words(self.turns), refused, taken[-1].run_id)
        assert said(self.model.requests[-1]) == [*words(taken[:-1]), taken[-1].question]

    def script(self, turn, *before):
        turn.reply = next(self._texts)
        self.model.on(turn.question, [*before, turn.reply])

    def new_turn(self, *before):
        self.turns.append(turn := Turn(next(self._texts)))
        self.script(turn, *before)
        return turn

    def go_back_to(self, turns):
        turn = self.random.choice(turns)
        del self.turns[self.turns.index(turn) + 1 :]
        return turn

    async def ask(self):
        turn = self.new_turn()
        turn.run_id = await self.user.send(turn.question)

    async def queue(self):
        turn = self.new_turn(gate := Gate())
        turn.run_id = await self.user.send(turn.question)
        await self.ask()
        gate.open()

    async def stop_early(self):
        turn = self.new_turn(gate := Gate())
        turn.run_id, turn.reply = await self.user.send(turn.question), None
        await gate.reached()
        await self.user.cancel(turn.run_id)

    async def fail(self):
        turn = self.new_turn(HttpError(404))
        turn.run_id, turn.reply = await self.user.send(turn.question), None

    async def be_refused(self):
        self.turns.append(turn := Turn(next(self._texts)))
        await self.user.send_refused(turn.question)

    async def edit(self):
        old = self.go_back_to(self.turns)
        self.turns.pop()
        turn = self.new_turn()
        turn.run_id = await self.user.edit(old.question, turn.question)

    async def regenerate(self):
        turn = self.go_back_to([turn for turn in self.turns if turn.run_id][-3:])
        old_reply = turn.reply
        self.script(turn)
        turn.run_id = await self.user.regenerate(old_reply, turn.run_id)

    async def retry(self):
        if unfinished := [turn for turn in self.turns if turn.run_id and not turn.reply]:
            turn = self.go_back_to(unfinished)
            self.script(turn)
            turn.run_id = await self.user.retry(turn.run_id)


def words(turns):
    return [text for turn in turns for text in (turn.question, turn.reply) if text]


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("language", ["python", "typescript"])
async def test_the_screen_and_the_prompt_follow_the_turns(stack, connect, language, seed):
    if language == "python":
        user = PythonUser(stack, await stack.client())
    else:
        user = TypeScriptUser(await connect())
    chat = Chat(user, stack.model, seed)
    for ways_back in ([chat.regenerate, chat.edit], [chat.retry, chat.regenerate]):
        ways_on = [chat.queue, chat.stop_early, chat.fail]
        chat.random.shuffle(ways_on)
        ways_on.insert(chat.random.randint(1, 3), chat.be_refused)
        for move in (*ways_on, *ways_back, chat.ask):
            await move()
            await chat.check()


async def test_a_refused_message_is_sent_again_and_read_once(stack, connect):
    script = stack.model.on("Transfer 500 to Bob", "Done.")
    client = await connect(headers=OVER_QUOTA)
    viewer = await connect(client.name)
    with pytest.raises(ClientError, match="Not now"):
        await client.send("Transfer 500 to Bob")
    state = await viewer.until(lambda state: any("notTaken" in m for m in state["messages"]))

    await client.setHeaders({})
    await client.retry(state["messages"][0]["key"])
    state = await client.rests("complete")

    assert [each.get("notTaken") for each in state["messages"]] == [None, None]
    assert {each["delivery"] for each in state["messages"]} == {"sent"}
    assert [each["content"] for each in script.requests[0].messages[1:]] == ["Transfer 500 to Bob"]


async def test_a_skipped_message_is_withdrawn_and_sent_again_at_the_end(stack, connect):
    script = stack.model.on("Lost", "Found.")
    client = await connect()
    await client.disturb("chat", "swallow")
    await client.send("Lost")
    await client.disturb("chat")
    await client.send("Next")
    skipped, *_ = (await client.shows("Lost", "Next", "OK."))["messages"]
    assert skipped["notTaken"] == "skipped"

    await client.retry(skipped["key"])
    state = await client.rests("complete", "complete")

    assert texts_in(state) == ["Lost", "Next", "OK.", "Lost", "Found."]
    assert state["messages"][0]["notTaken"] == "discarded"
    assert [each["content"] for each in script.requests[0].messages[1:]] == ["Next", "OK.", "Lost"]


async def test_a_discarded_message_is_marked_for_all_and_never_read(stack, connect):
    script = stack.model.on("Never mind", "Fine.")
    client = await connect(headers={"x-turn-down": "chat 1 503 3600"})
    viewer = await connect(client.name)
    with pytest.raises(ClientError, match="unreachable"):
        await client.send("Transfer 500 to Bob")
    (failed,) = (await client.state())["messages"]

    await client.discard(failed["key"])
    await viewer.until(
        lambda state: [m.get("notTaken") for m in state["messages"]] == ["discarded"]
    )
    await client.send("Never mind")
    await client.rests("complete")

    assert [each["content"] for each in script.requests[0].messages[1:]] == ["Never mind"]
