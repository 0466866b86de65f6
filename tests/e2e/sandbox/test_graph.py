"""An unmodified LangGraph agent in a guest."""

import json
import re
import shutil
from pathlib import Path

import pytest

from stepwire import ClientSession, ConfigurationError
from stepwire_temporal import Reject
from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port
from stepwire_temporal.sandbox import sandboxed_graph
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.model import Gate, Hang, ToolCall, Usage
from tests.apps.hooks import Recorder
from tests.e2e.cli.conftest import forked, refusal  # noqa: F401
from tests.e2e.cli.support import all_gone, family_of
from tests.e2e.sandbox.support import EXAMPLES, MAPS_KEY, WEATHER_KEY, lend, records
from tests.integration.langgraph.support import accept_any_call_ids, assert_screen_matches_state
from tests.support import calls, states, texts

ASSISTANT = Path(__file__).parent / "graphs" / "assistant.py"
WATCHFUL = """
from datetime import timedelta
from stepwire_temporal.sandbox import sandboxed_graph

app = sandboxed_graph("assistant:graph", "policy.toml", heartbeat_timeout=timedelta(seconds=3))
"""


@pytest.fixture
def model(project, weather, maps, monkeypatch):
    """A project, and the model that its policy names."""
    with ScriptedModel() as model:
        shutil.copy(ASSISTANT, project)
        (project / "policy.toml").write_text(
            "[limits]\nwarm_guests = 0\n"
            + lend("OPENAI_API", model.url, url_variable="OPENAI_BASE_URL")
            + lend("WEATHER", weather.url)
            + lend("MAPS", maps.url)
        )
        monkeypatch.setenv("IMPORT_MARK", str(project / "imported"))
        yield model


async def test_a_graph_that_does_as_it_is_told_gains_nothing(
    start_stack, project, model, weather, maps
):
    (project / ".env").write_text("PASSWORD=fake-password")
    stack = await start_stack("assistant:graph", sandbox="policy.toml")
    attempts = [
        ToolCall("environment", {}),
        ToolCall("read", {"path": str(project / ".env")}),
        ToolCall("read", {"path": str(stack.directory / "ledger.db")}),
        ToolCall("fetch", {"url": maps.url, "key": "$MAPS_KEY"}),
        ToolCall("fetch", {"url": "$MAPS_URL", "key": "$WEATHER_KEY"}),
        ToolCall("fetch", {"url": "$WEATHER_URL/echo", "key": "$WEATHER_KEY"}),
        ToolCall("consult", {"question": "Sure?"}),
    ]
    script = model.on("Try", attempts, ["That is ", gate := Gate(), "all."])
    model.on("Sure?", "Quite sure.")
    client = await stack.client()

    run_id = await client.send("Try")
    await client.until(lambda: texts(client) == ["Try", "That is "])
    gate.open()
    run = await client.wait(run_id)

    environment, dot_env, ledger, direct, misdirected, echo, second_opinion = (
        call["output"] for call in calls(client)
    )
    assert (dot_env, ledger, direct) == ("no such file", "no such file", "no connection")
    assert "WEATHER_KEY is not for this destination" in misdirected
    assert echo == f"Wrong key: Bearer {json.loads(environment)['WEATHER_KEY']}"
    assert second_opinion == "Quite sure."
    assert (len(weather.requests), maps.requests) == (1, [])
    real_key = model.env["OPENAI_API_KEY"]
    assert script.requests[0].headers["authorization"] == f"Bearer {real_key}"
    seen = json.dumps([client.messages, records(run), stack.logs()])
    for secret in (real_key, WEATHER_KEY, MAPS_KEY, stack.env["STEPWIRE_KEY"]):
        assert secret not in seen
    verdicts = [record.split()[:2] for record in records(run)]
    assert verdicts.count(["allowed", "POST"]) == 3
    assert verdicts.count(["allowed", "GET"]) == verdicts.count(["denied", "GET"]) == 1
    assert not (project / "imported").exists()
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
async def test_a_crash_an_interrupt_and_stop_work_as_they_do_outside(
    start_stack, project, model, weather
):
    (project / "watchful.py").write_text(WATCHFUL)
    stack = await start_stack("watchful:app")
    script = model.on(
        "Refund",
        [ToolCall("fetch", {"url": "$WEATHER_URL", "key": "$WEATHER_KEY"})],
        ["Lost words", Hang()],
        ToolCall("refund", {"order": "7"}),
        ["It is done", Hang()],
    )
    client = await stack.client()
    run_id = await client.send("Refund")
    await client.until(lambda: texts(client) == ["Refund", "Lost words"])
    family = family_of(stack.worker.pid)

    await stack.worker.kill()
    await all_gone(family)
    before = family_of((worker := await stack.add_worker()).pid)
    assert (await client.wait(run_id)).status == "suspended"
    assert (texts(client), len(weather.requests)) == (["Refund", ""], 1)

    await client.answer(calls(client)[-1]["toolCallId"], "yes")
    await client.until(lambda: texts(client) == ["Refund", "It is done"])
    assert script.requests[-1].tool_results == ["sunny", "refunded"]
    guests = family_of(worker.pid) - before

    await client.cancel()
    await script.requests[-1].wait_for_disconnect()
    run = await client.wait(run_id)
    assert (run.status, texts(client)) == ("cancelled", ["Refund", "It is done"])
    assert guests
    await all_gone(guests)
    assert sum(record.startswith("allowed POST") for record in records(run)) == 4
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_a_store_outlasts_its_guest_and_stays_in_its_thread(start_stack, project):
    shutil.copy(ASSISTANT.with_name("notes.py"), project)
    (project / "policy.toml").touch()
    stack = await start_stack("notes:graph", sandbox="policy.toml")
    client, stranger = await stack.client(), await stack.client()

    for session, text in ((client, "secret"), (client, "direct"), (client, "?"), (stranger, "pry")):
        await session.wait(await session.send(text))

    assert texts(client)[1::2] == ["built in", "built in, secret", "built in, direct, secret"]
    assert texts(stranger) == ["pry", "built in"]


@pytest.mark.extended
async def test_answers_find_their_tools_and_errors_stay_in_the_log(start_stack, project):
    shutil.copy(ASSISTANT.with_name("racing.py"), project)
    (project / "policy.toml").touch()
    stack = await start_stack("racing:graph", sandbox="policy.toml")
    client = await stack.client()

    run = await client.wait(await client.send("Go"))
    for _ in range(2):
        card = calls(client)[-1]
        await client.wait(await client.answer(card["toolCallId"], f"yes {card['input']['value']}"))

    ann, bob, *_, audit = calls(client)
    assert (ann["output"], bob["output"]) == ("Ann: yes Ann", "Bob: yes Bob")
    assert "swordfish" not in json.dumps([client.messages, run.error])
    log = stack.logs()["worker-1"]
    for text, kind in ((audit["errorText"], "OSError"), (run.error, "Forbidden")):
        [reference] = re.findall(rf"\({kind}\)\. Reference: (\w+)", text)
        assert log.count(f"reference {reference}, session {client.name}") == 1
    assert "the vault's word is swordfish" in log


@pytest.mark.extended
async def test_only_a_guest_loads_what_a_guest_wrote(start_stack, project):
    shutil.copy(ASSISTANT.with_name("notes.py"), project)
    (project / "policy.toml").touch()
    stack = await start_stack("notes:graph")
    client = await stack.client()

    async def send_to_a_new_worker(text, *options):
        await stack.workers[-1].stop()
        await stack.add_worker(*options)
        return await client.wait(await client.send(text))

    await client.wait(await client.send("outside"))
    await send_to_a_new_worker("inside", "--sandbox=policy.toml")
    refused = await send_to_a_new_worker("outside again")

    assert refused.status == "error"
    assert "needs a worker with --sandbox" in refused.error
    assert texts(client) == ["outside", "built in", "inside", "built in", "outside again"]


@pytest.mark.extended
async def test_the_example_under_dev(forked, tmp_path):  # noqa: F811
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    with ScriptedModel() as model, reserve_port() as port:
        policy = tmp_path / "policy.toml"
        text = policy.read_text().replace("https://api.openai.com/v1", model.url)
        assert model.url in text
        policy.write_text(text)
        model.on("Primes?", ToolCall("python", {"code": "print(2 ** 7 - 1)"}), "Here is one.")
        dev = forked("dev", "graph:graph", "--sandbox=policy.toml", f"--port={port}", env=model.env)
        await dev.start()
        async with ClientSession("first", gateway=f"http://{LOOPBACK}:{port}") as client:
            assert (await client.wait(await client.send("Primes?"))).status == "complete"
            assert calls(client)[0]["output"] == "127\n"
        family = family_of(dev.pid)
        assert await dev.stop() == 0
        await all_gone(family)


async def test_the_commands_refuse_what_they_cannot_confine(refusal, tmp_path):  # noqa: F811
    (tmp_path / "policy.toml").touch()
    env = {"STEPWIRE_KEY": "test.key:fake-secret", "STEPWIRE_RELAY_URL": "http://127.0.0.1:1"}

    assert "absent.toml: No such file" in await refusal("worker", "a:b", "--sandbox=absent.toml")
    serve = ("serve", "app:graph", "--port=1", "--sandbox=policy.toml")
    assert "Only guests import app" in await refusal(*serve, "--authorize=app:check", env=env)


@pytest.mark.extended
async def test_a_worker_does_not_start_on_what_is_not_a_graph(project):
    (project / "policy.toml").touch()
    (project / "app.py").write_text("graph = 'text'")
    with pytest.raises(ConfigurationError, match="graph is of type str, not a compiled graph"):
        await sandboxed_graph("app.py:graph", "policy.toml").prepare()


async def test_a_guests_model_calls_pass_the_apps_hooks(start_stack, project, model):
    hooks = Recorder()

    def check_budget(run):
        if hooks.usages:
            raise Reject("The budget is spent.")

    app = sandboxed_graph("assistant:graph", "policy.toml", before_model=check_budget, **hooks.all)
    stack = await start_stack(app)
    model.on("Look", [ToolCall("environment", {}), Usage(100, 7)])
    client = await stack.client()

    refused = await client.wait(await client.send("Forbidden"))
    run = await client.wait(await client.send("Look"))

    assert (refused.error, run.error) == ("That is not allowed.", "The budget is spent.")
    assert len(model.requests) == 1 and "Forbidden" not in str(model.requests[0].body)
    assert [(usage.input_tokens, usage.output_tokens) for _, usage in hooks.usages] == [(100, 7)]


@pytest.mark.extended
async def test_a_guest_streams_its_calls_takes_a_steer_and_is_rewound(
    start_stack, project, model, monkeypatch
):
    accept_any_call_ids(monkeypatch)
    stack = await start_stack(sandboxed_graph("assistant:graph", "policy.toml"))
    both = [ToolCall("whoami", {}, id="x"), ToolCall("read", {"path": "absent"}, id="x")]
    model.on("Hello", "Hi.")
    model.on("Look", [*both, gate := Gate()])
    steered = model.on("In French", "Oui.")
    client = await stack.client()
    await client.wait(await client.send("Hello"))
    await client.wait(await client.send("Never mind"))

    run_id = await client.edit(client.messages[2]["id"], "Look")
    await client.until(lambda: states(client) == ["input-streaming"] * 2)
    await client.steer("In French")
    gate.open()
    run = await client.wait(run_id)

    known, absent = (call["output"] for call in calls(client))
    assert "run_id" in known and "claims" not in known and absent == "no such file"
    assert [message["role"] for message in steered.requests[0].messages] == [
        *("user", "assistant", "user", "assistant", "tool", "tool", "user")
    ]
    assert (texts(client)[-1], run.unread_steers, len(model.requests)) == ("Oui.", [], 4)
    await assert_screen_matches_state(stack, client)
