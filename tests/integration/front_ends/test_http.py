"""What every HTTP protocol shares: proxies, readers that stall, owners, rights and origins."""

import asyncio
import json
import re
import socket
from dataclasses import replace
from urllib.parse import urlsplit
from uuid import uuid4

import httpx
import psutil
import pytest
import pytest_asyncio

from stepwire import Caller
from stepwire_temporal import Reject
from stepwire_temporal.gateway import streaming
from stepwire_temporal.gateway.auth import NotOwner
from stepwire_temporal.gateway.sessions import Sessions
from stepwire_temporal.testing import Stack
from stepwire_temporal.testing.model import Gate, Hang
from tests.apps import agents
from tests.support import ROOT, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

ANN, EVE = {"x-user": "ann"}, {"x-user": "eve"}
PAGE = "http://127.0.0.1:3000"
each_protocol = pytest.mark.parametrize("protocol", ["use-chat", "ag-ui", "threads"])


def asking(protocol, session, text):
    """The path and the body of a request that sends a message, and streams its reply."""
    message = {"id": uuid4().hex, "role": "user"}
    if protocol == "use-chat":
        message["parts"] = [{"type": "text", "text": text}]
        return "/api/chat", {"id": session, "messages": [message]}
    messages = [message | {"content": text}]
    if protocol == "ag-ui":
        return "/api/ag-ui", {"threadId": session, "runId": uuid4().hex, "messages": messages}
    run = {"assistant_id": "agent", "stream_mode": "messages-tuple", "if_not_exists": "create"}
    run |= {"input": {"messages": messages}, "on_disconnect": "continue"}
    return f"/threads/{session}/runs/stream", run


async def ask(http, protocol, session, text="Hi", headers=None):
    path, body = asking(protocol, session, text)
    return await http.post(path, json=body, headers=headers)


async def read_until(lines, text):
    async for line in lines:
        if text in line:
            return
    pytest.fail(f"The stream ended without {text!r}.")


def authorize(request, session):
    rights = request.headers.get("x-rights", "read send approve cancel").split()
    user = request.headers.get("x-user")
    return user and Caller(user, rights, any_owner=user == "admin")


def moderate(run, message):
    if "password" in message.text:
        raise Reject("No passwords.")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stack(stepwire_temporal_server):
    app = replace(agents.agent, on_input=moderate, authorize=authorize)
    env = {"STEPWIRE_ALLOWED_ORIGINS": PAGE}
    async with Stack(app, env=env, temporal=stepwire_temporal_server) as started:
        yield started


@pytest_asyncio.fixture(loop_scope="module")
async def stack(shared_stack):
    async with shared_stack.shared() as own:
        yield own


@pytest_asyncio.fixture(loop_scope="module")
async def http(stack):
    async with httpx.AsyncClient(base_url=stack.gateway.url, headers=ANN, timeout=30) as client:
        yield client


@pytest.mark.extended_except("use-chat")
@each_protocol
async def test_nginx_holds_nothing_back_and_any_gateway_stops_the_reply(
    stack, http, nginx, monkeypatch, protocol
):
    monkeypatch.setattr(streaming, "_KEEPALIVE_SECONDS", 0.3)
    script = stack.model.on("Tell", ["Once", gate := Gate(), "upon", Hang()])
    gateways = [stack.gateway.url, (await stack.add_gateway()).url]
    http.base_url = nginx(*gateways, directives="gzip on; gzip_types *;").url
    path, body = asking(protocol, session := str(uuid4()), "Tell")

    async with http.stream("POST", path, json=body) as response:
        lines = response.aiter_lines()
        await read_until(lines, "Once")
        await read_until(lines, ": keep-alive")
        gate.open()
        await read_until(lines, "upon")
        assert (await http.post(f"/api/chat/{session}/cancel")).status_code == 204
        async for _ in lines:
            pass

    assert response.headers["content-encoding"] == "gzip"
    await script.requests[0].wait_for_disconnect()


@pytest.mark.parametrize("protocol", ["use-chat", "ag-ui"])
async def test_nginx_as_the_manual_has_it_passes_a_long_conversation(stack, http, nginx, protocol):
    (limit,) = re.findall("client_max_body_size .*;", (ROOT / "docs/front-ends.md").read_text())
    http.base_url = nginx(stack.gateway.url, directives=limit).url
    path, body = asking(protocol, name := uuid4().hex, "Hi")
    (earlier,) = asking(protocol, name, "Long. " * 400_000)[1]["messages"]
    body["messages"].insert(0, earlier | {"role": "assistant"})

    assert "OK." in (await http.post(path, json=body)).text


@pytest.mark.extended
@each_protocol
async def test_a_reader_that_does_not_read_is_dropped_and_the_reply_goes_on(
    stack, http, monkeypatch, protocol
):
    monkeypatch.setenv("STEPWIRE_LIMIT_STALL_SECONDS", "1")
    gateway = await stack.add_gateway()
    stack.model.on("Tell", [*["Long. " * 5000] * 12, gate := Gate(), "The end."])
    path, body = asking(protocol, session := str(uuid4()), "Tell")
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nX-User: ann\r\n"

    with socket.socket() as reader:
        # With small segments, the kernel buffers little at either end.
        reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", urlsplit(gateway.url).port))
        reader.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        await gate.reached()
        held = psutil.Process().net_connections
        await eventually(lambda: all(each.raddr != reader.getsockname() for each in held()))
        assert reader.recv(12) == b"HTTP/1.1 200"
    gate.open()

    assert "The end." in (await http.get(f"/api/chat/{session}/stream")).text


@each_protocol
async def test_a_bare_id_is_private_on_every_route_and_a_composed_name_is_not(http, protocol):
    bare, composed = f"Chat{uuid4().hex[:12]}", f"team:{uuid4().hex}"
    if protocol == "threads":
        bare = str(uuid4())
    for name in (bare, composed):
        assert "OK." in (await ask(http, protocol, name)).text

    async def statuses(name, headers):
        thread = {"threadId": name, "runId": "1", "messages": []}
        responses = await asyncio.gather(
            http.get("/api/token", params={"sessionName": name}, headers=headers),
            http.get(f"/api/chat/{name}", headers=headers),
            http.get(f"/api/chat/{name}/stream", headers=headers),
            http.post(f"/api/chat/{name}/cancel", headers=headers),
            http.post("/api/ag-ui/connect", json=thread, headers=headers),
            http.post("/api/ag-ui/cancel", json=thread, headers=headers),
            http.get(f"/threads/{name}/state", headers=headers),
        )
        return {each.status_code for each in responses}

    assert await statuses(bare, EVE) == {403, 404}
    for other, status in {"use-chat": 403, "ag-ui": 403, "threads": 404}.items():
        assert (await ask(http, other, bare, headers=EVE)).status_code == status
    assert await statuses(bare, {"x-user": "admin"}) == {200, 204}
    assert await statuses(composed, EVE) == {200, 204}


async def test_of_two_callers_who_race_for_an_id_one_gets_it(stack, http):
    name = uuid4().hex

    responses = await asyncio.gather(
        ask(http, "use-chat", name, headers=ANN), ask(http, "ag-ui", name, headers=EVE)
    )

    assert sorted(each.status_code for each in responses) == [200, 403]
    assert len(stack.model.requests) == 1


async def test_a_caller_who_opened_an_id_before_another_took_it_is_refused(stack, http):
    name = uuid4().hex

    async with (
        Sessions(agents.agent, settings=stack.settings) as sessions,
        sessions.open(name, Caller("eve")) as late,
    ):
        await ask(http, "use-chat", name)
        await late.feed.refresh()
        for attempt in (lambda: late.create({}), lambda: late.send("Me too", creates=True)):
            with pytest.raises(NotOwner):
                await attempt()


@each_protocol
async def test_authorize_rights_and_hooks_apply(stack, http, protocol):
    name = str(uuid4())

    for headers in ({"x-user": ""}, EVE | {"x-rights": "read"}):
        assert (await ask(http, protocol, name, headers=headers)).status_code == 403
    assert "No passwords." in (await ask(http, protocol, name, "My password")).text
    stop = await http.post(f"/api/chat/{name}/cancel", headers={"x-rights": "read send"})

    assert (stop.status_code, stack.model.requests) == (403, [])


@pytest.mark.extended_except("threads")
@each_protocol
async def test_a_caller_past_a_limit_is_told_when_to_come_back(stack, http, monkeypatch, protocol):
    monkeypatch.setenv("STEPWIRE_LIMIT_OPEN_RUNS", "1")
    http.base_url = (await stack.add_gateway()).url
    stack.model.on("Tell", ["Once", gate := Gate()])
    first = asyncio.create_task(ask(http, protocol, str(uuid4()), "Tell"))
    await gate.reached()

    refused = await ask(http, protocol, str(uuid4()))
    gate.open()

    assert (refused.status_code, (await first).status_code) == (429, 200)
    assert int(refused.headers["retry-after"]) > 0


@each_protocol
async def test_only_an_allowed_origin_gets_in(stack, http, protocol):
    path, body = asking(protocol, str(uuid4()), "Hi")
    stranger, asks = "http://127.0.0.1:3001", {"access-control-request-method": "POST"}

    for origin, allowed in ((PAGE, PAGE), (stranger, None)):
        preflight = await http.options(path, headers=asks | {"origin": origin})
        assert preflight.headers.get("access-control-allow-origin") == allowed
    # A browser sends this without asking first.
    plain = {"origin": stranger, "content-type": "text/plain"}
    refused = await http.post(path, content=json.dumps(body), headers=plain)
    assert (refused.status_code, stack.model.requests) == (403, [])
    assert "STEPWIRE_ALLOWED_ORIGINS" in refused.text

    reply = await http.post(path, json=body, headers={"origin": PAGE})
    assert (reply.headers["access-control-allow-origin"], "OK." in reply.text) == (PAGE, True)
