import logging

import pytest
from ably import AblyRest
from websockets import InvalidStatus

from stepwire.relay.auth import ClientCredential
from stepwire.relay.protocol import Op
from tests.integration.relay.support import BROWSER, KEY, SECRET, ServedRelay, append, token


@pytest.mark.parametrize(
    ("pattern", "name", "allowed"),
    [
        ("*", "a:b", True),
        ("[*]*", "a", True),
        ("a:*", "a:b:c", True),
        ("a:*", "a", False),
        ("a:*:c", "a:b:c", True),
        ("a:*:c", "a:b:x:c", False),
        ("a*", "ab", False),
        ("a", "a:b", False),
        ("a:b", "a:*", False),
    ],
)
def test_capability_patterns(pattern, name, allowed):
    assert ClientCredential({pattern: ["publish"]}, None).allows(name, "publish") is allowed


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ({"key": "app.key:wrong"}, 40101),
        ({"token": "not a token"}, 40101),
        ({"token": token(secret="another-secret-that-is-long-enough")}, 40101),
        ({"token": token(kid="app.other")}, 40101),
        ({"token": token(ttl=-1)}, 40142),
        ({"token": token(ttl=200_000)}, 40101),
        ({"token": token("alice", ttl=3600), "clientId": "bob"}, 40102),
        ({"token": token(ttl=3600), "clientId": "bob"}, 40102),
    ],
)
async def test_bad_credentials_do_not_connect(relay, query, code):
    async with relay.client(**query) as client:
        assert (client.greeting["action"], client.greeting["error"]["code"]) == (Op.ERROR, code)


async def test_a_browser_token_opens_one_channel_under_one_name(relay, channel):
    browser = token("alice", {channel: BROWSER})
    async with relay.client(browser) as client:
        [serial] = await client.publish(channel, {"data": "x"})
        assert (await client.attach("other"))["error"]["code"] == 40160
        assert (await client.refusal("other", {"data": "x"})).code == 40160
        assert (await client.refusal(channel, append(serial, "x"))).code == 40160
        assert (await client.refusal(channel, {"clientId": "bob"})).code == 40012
    assert (await relay.request("GET", "/channels/other/messages", browser)).status_code == 401
    assert [message["clientId"] for message in await relay.history(channel)] == ["alice"]


async def test_the_right_to_update_ones_own_stops_at_others(relay, channel):
    rights = {channel: ["publish", "message-update-own"]}
    async with relay.client(token("a", rights)) as a, relay.client(token("b", rights)) as b:
        [serial] = await a.publish(channel, {"data": ""})
        await a.publish(channel, append(serial, "mine"))
        assert (await b.refusal(channel, append(serial, "x"))).code == 40160
        assert (await a.refusal(channel, {"action": 2, "serial": serial})).code == 40160


async def test_a_token_that_may_only_publish_receives_nothing(relay, channel):
    async with relay.client(token("alice", {channel: ["publish"]})) as client:
        await client.attach(channel, params={"rewind": "10"})
        await client.submit(channel, {"data": "x"})
        assert (await client.read())["action"] == Op.ACK


async def test_the_relay_asks_for_a_new_token_and_applies_it(relay, channel):
    async with relay.client(token("alice", ttl=2)) as client:
        await client.attach(channel)
        await client.next(Op.AUTH)
        renewed = token("alice", {"other": BROWSER}, ttl=1)
        await client.send(action=Op.AUTH, auth={"accessToken": renewed})
        await client.next(Op.CONNECTED)
        assert (await client.next(Op.ERROR))["channel"] == channel
        assert (await client.next(Op.DISCONNECTED))["error"]["code"] == 40142


async def test_a_signed_token_request_works_once(relay):
    async with AblyRest(KEY, endpoint=f"127.0.0.1:{relay.port}/", tls=False) as ably:
        signed = (await ably.auth.create_token_request({"client_id": "alice"})).to_dict()

    async def ask(request):
        path = "/keys/app.key/requestToken"
        return (await relay.request("POST", path, token("someone"), json=request)).json()

    assert (await ask({**signed, "clientId": "bob"}))["error"]["code"] == 40101
    assert (await ask(signed))["clientId"] == "alice"
    assert (await ask(signed))["error"]["code"] == 40105


async def test_only_listed_origins_and_loopback_hosts_get_in(sqlite_url):
    page = "http://localhost:8000"
    with ServedRelay(sqlite_url, origins=[page]) as relay:
        asking = {"Origin": page, "Access-Control-Request-Method": "GET"}
        preflight = await relay.request("OPTIONS", "/time", headers=asking)
        assert preflight.headers["Access-Control-Allow-Origin"] == page
        assert preflight.headers["Access-Control-Allow-Credentials"] == "true"
        for headers in ({"Origin": "http://other.test"}, {"Host": "localhost.other.test"}):
            assert (await relay.request("GET", "/time", headers=headers)).status_code == 403

        async with relay.client(socket_options={"origin": page}) as client:
            assert client.greeting["action"] == Op.CONNECTED
        with pytest.raises(InvalidStatus, match="403"):
            async with relay.client(socket_options={"origin": "http://other.test"}):
                pass


async def test_credentials_reach_no_log(sqlite_url, caplog):
    caplog.set_level(logging.DEBUG)
    credential = token("alice")
    with ServedRelay(sqlite_url) as relay:
        async with relay.client(), relay.client(credential), relay.client(key=KEY + "x"):
            await relay.request("GET", f"/channels/a/messages?access_token={credential}")
    logged = [r.getMessage() for r in caplog.records if r.threadName != "MainThread"]
    assert logged
    assert not [line for line in logged if SECRET in line or credential in line]
