"""What was refused is not read, and what has run is neither repeated nor hidden."""

import pytest

from stepwire import InvalidInput, Refused
from stepwire_temporal.testing.model import Gate, Hang, HttpError, ToolCall
from tests.faults.guarantees.support import finish, until
from tests.support import calls, said, states, texts

impatient = pytest.mark.stack("tests.apps.faults:impatient")


async def fail_after_a_refund(stack, client, *later_replies):
    script = stack.model.on(
        "Refund", ToolCall("refund", {"order": "7"}, id="c"), HttpError(400), *later_replies
    )
    await client.wait(await client.send("Refund"))
    run = await finish(client, await client.approve("c"))
    assert run.status == "error"
    return script, run


@pytest.mark.also_hosted
async def test_a_retry_carries_on_after_the_refund(stack, journal):
    client = await stack.client()
    script, failed = await fail_after_a_refund(stack, client, HttpError(400), "Refunded.")

    second = await finish(client, await client.retry())
    third = await finish(client, await client.retry())

    assert (second.retries, third.retries, third.status) == (failed.id, second.id, "complete")
    assert (texts(client), states(client)) == (["Refund", "", "Refunded."], ["output-available"])
    assert script.requests[-1].messages == script.requests[1].messages
    assert len(journal.entries("refund")) == 1
    await stack.assert_agreement(client)
    for run_id, reason in ((failed.id, "already retried"), (third.id, "failed or was stopped")):
        with pytest.raises(Refused, match=reason):
            await client.retry(run_id)
    with pytest.raises(InvalidInput, match="no run 'other'"):
        await client.retry("other")


@pytest.mark.extended
async def test_a_retry_replaces_unfinished_text_and_so_does_its_regeneration(stack, stock, journal):
    script = stack.model.on(
        "Look", ToolCall("lookup", {"key": "k"}), ["It is", Hang()], "It is here.", "It is there."
    )
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Look")
    await until(client, lambda: texts(client) == ["Look", "It is"])
    await client.cancel()
    await finish(client, run_id)

    await watcher.wait(await client.retry(run_id), "complete")
    await until(client, lambda: texts(client) == ["Look", "", "It is here."])
    assert (texts(watcher), watcher.errors) == (["Look", "It is", "It is here."], [])
    await finish(client, await watcher.regenerate(watcher.messages[-1]["id"]))

    assert texts(client) == ["Look", "", "It is there."]
    assert script.requests[1].messages == script.requests[2].messages == script.requests[3].messages
    assert (len(calls(client)), len(journal.entries("lookup"))) == (1, 1)


@pytest.mark.extended
async def test_the_model_hears_of_a_refund_that_a_regeneration_or_an_edit_abandons(stack):
    client = await stack.client()
    script, _ = await fail_after_a_refund(stack, client, "That was done already.")
    edited = stack.model.on("Refund, please", "It is done.")

    await finish(client, await client.regenerate())
    await finish(client, await client.edit(client.messages[0]["id"], "Refund, please"))

    assert texts(client) == ["Refund, please", "It is done."]
    for request in (script.requests[-1], edited.requests[-1]):
        note, question = said(request)
        assert note.endswith('\n{"tool":"refund","input":{"order":"7"},"result":"refunded 7"}')
        assert question == request.prompt


@pytest.mark.extended
async def test_a_stock_clients_message_with_no_run_is_skipped(stack, stock):
    script = stack.model.on("Transfer 500 to Bob", "Done.")
    sender = await stock(stack)
    client = await stack.client(sender.session)

    await sender.send("Transfer 500 to Bob", post=False)
    await finish(client, await sender.send("Transfer 500 to Bob"))

    assert said(script.requests[0]) == ["Transfer 500 to Bob"]
    assert client.not_taken == {client.messages[0]["id"]: "skipped"}


async def test_messages_that_wait_for_a_worker_are_answered_in_order(stack):
    scripts = [stack.model.on(question, question.lower()) for question in "ABC"]
    client = await stack.client()
    await stack.worker.freeze()
    run_ids = [await client.send(question) for question in "ABC"]

    await stack.worker.thaw()
    await finish(client, run_ids[-1])

    assert texts(client) == list("AaBbCc")
    assert said(scripts[-1].requests[0]) == list("AaBbC")


@pytest.mark.extended
@impatient
async def test_retrying_a_run_that_was_turned_away_takes_its_message(stack):
    stack.model.on("First", [gate := Gate(), "One."])
    script = stack.model.on("Second", "Two.")
    client = await stack.client()
    first = await client.send("First")
    await gate.reached()
    await finish(client, await client.send("Second"))
    gate.open()
    await finish(client, first)

    await finish(client, await client.retry())

    assert (texts(client), client.not_taken) == (["First", "One.", "Second", "Two."], {})
    assert said(script.requests[0]) == ["First", "One.", "Second"]
