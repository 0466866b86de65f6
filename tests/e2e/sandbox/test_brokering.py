"""The proxy and identities, between a real guest and two loopback mocks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwire_temporal.sandbox.audit import Denied
from stepwire_temporal.sandbox.graph import checked_event
from stepwire_temporal.sandbox.host import MAX_DENIALS, GuestFailed
from stepwire_temporal.sandbox.policy import Credential
from stepwire_temporal.sandbox.proxy import Grant, Scrubber, outgoing_headers
from tests.e2e.sandbox.support import MAPS_KEY, WEATHER_KEY, lend, python
from tests.support import eventually


@pytest.fixture
def policy(weather, maps):
    only_reading = {"header": "X-Token", "routes": ["get /places/*"]}
    return lend("WEATHER", f"{weather.url}/v1") + lend("MAPS", maps.url, **only_reading)


async def test_the_real_key_goes_in_one_header_to_its_destination(
    start_shell, policy, weather, maps
):
    shell = await start_shell(policy)

    first, second = await shell.python("""
        key = env["WEATHER_KEY"]
        call(env["WEATHER_URL"] + f"/today?q={key}", key, "POST", key, x_note=key,
             x_api_key="another account", host="other.test", range="bytes=0-3", cookie="a=b")
        call(env["MAPS_URL"] + "/places/oslo", x_token=env["MAPS_KEY"])
    """)

    [request], placeholder = weather.requests, shell.guest.grants["WEATHER_KEY"].placeholder
    assert (request.path, request.body) == (f"/v1/today?q={placeholder}", placeholder.encode())
    assert request.headers == {
        "authorization": f"Bearer {WEATHER_KEY}",
        "x-note": placeholder,
        "host": weather.url.removeprefix("http://"),
        "accept-encoding": "identity",
        "content-length": str(len(placeholder)),
    }
    assert maps.requests[0].headers["x-token"] == MAPS_KEY
    assert first["body"] == second["body"] == "sunny"
    assert "set-cookie" not in first["headers"]
    assert list(map(str, shell.decisions)) == [
        "allowed a command for alice",
        f"allowed POST 127.0.0.1:{weather.server_port}/v1/today",
        f"allowed GET 127.0.0.1:{maps.server_port}/places/oslo",
    ]


def test_a_header_is_dropped_however_its_name_is_spelt():
    credential = Credential(destination="https://maps.test", url_variable="URL", header="X-Token")
    loan = Grant("KEY", credential, "real", "placeholder")
    others = [(name, "a") for name in ("x_token", "x_api_key", "x_http_method_override", "x_note")]

    sent = outgoing_headers([("x-token", "placeholder"), *others], loan, [loan])

    assert dict(sent) == {"x_note": "a", "x-token": "real", "accept-encoding": "identity"}


async def test_all_else_is_denied_and_reaches_no_mock(start_shell, policy, weather, maps):
    shell = await start_shell(policy)
    expected = {
        'call(maps + "/places/oslo", x_token=key)': "WEATHER_KEY is not for this destination",
        'call(weather + "/today")': "the placeholder is missing",
        'call(weather + "/today", "sk-guess")': "not this guest's placeholder",
        'call(weather + "/../admin", key)': "could lead out",
        'call(weather + "/%2E%2e%2fadmin", key)': "could lead out",
        'call(weather + "/%252e%252e/admin", key)': "could lead out",
        'call(weather + "/..;/admin", key)': "could lead out",
        'call(weather + "/today", key, "TRACE")': "the method",
        f'call(weather + "@127.0.0.1:{maps.server_port}/", key)': "no such destination",
        'call(weather.replace("WEATHER_KEY", key), key)': "no such destination",
        'call(maps + "/places/a", None, "POST", x_token=env["MAPS_KEY"])': "MAPS_KEY.routes",
        'call(weather, key, "POST", bytes((32 << 20) + 1))': "over 32 MB",
    }
    names = 'weather, maps, key = env["WEATHER_URL"], env["MAPS_URL"], env["WEATHER_KEY"]'

    answers = await shell.python("\n".join([names, *expected]))

    for reason, answer, denial in zip(expected.values(), answers, shell.denials, strict=True):
        assert answer["status"] == 403
        assert reason in denial and denial in json.loads(answer["body"])["error"]["message"]
    assert weather.requests == maps.requests == []
    assert "sk-" not in str(shell.decisions)


async def test_a_key_that_comes_back_is_a_placeholder_again(start_shell, policy):
    shell = await start_shell(policy)

    echo, zipped, packed = await shell.python("""
        for path in ("echo", "zipped", "packed"):
            call(f"{env['WEATHER_URL']}/{path}", env["WEATHER_KEY"])
    """)

    bearer = f"Bearer {shell.guest.grants['WEATHER_KEY'].placeholder}"
    assert (echo["status"], echo["body"]) == (401, f"Wrong key: {bearer}")
    assert echo["headers"]["x-key"] == zipped["body"] == bearer
    assert packed["status"] == 403


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["abab/cdcd", "abab%2Fcdcd", "ab", "abab/c", "\n"])), st.data())
def test_a_stream_is_scrubbed_wherever_it_is_cut(words, data):
    stream = "".join(words).encode() + b"\n"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    scrubber = Scrubber([Grant("KEY", None, "abab/cdcd", "*")])

    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    expected = stream.replace(b"abab/cdcd", b"*").replace(b"abab%2Fcdcd", b"*")
    assert b"".join(map(scrubber.feed, pieces)) == expected


async def test_a_redirect_leads_back_to_the_proxy_or_nowhere(start_shell, policy, weather, maps):
    shell = await start_shell(policy)

    inside, *outside = await shell.python(f"""
        for place in ("/v1/today", "/v1beta", "/admin", {maps.url!r}):
            call(env["WEATHER_URL"] + "/moved?" + place, env["WEATHER_KEY"])
    """)

    assert inside["headers"]["location"] == shell.guest.grants["WEATHER_KEY"].base_url + "/today"
    assert [answer["status"] for answer in outside] == [403] * 3
    assert (len(weather.requests), maps.requests) == (4, [])


async def test_a_destination_that_is_down_is_a_502(start_shell, policy, weather):
    shell = await start_shell(policy)
    weather.shutdown()
    weather.server_close()
    [answer] = await shell.python('call(env["WEATHER_URL"], env["WEATHER_KEY"])')
    assert (answer["status"], shell.denials) == (502, [])


async def test_another_guests_placeholder_is_worth_nothing(start_shell, policy, weather):
    earlier, later = await start_shell(policy), await start_shell(policy)
    with earlier.working():
        placeholder = earlier.guest.grants["WEATHER_KEY"].placeholder
        [answer] = await later.python(f'call(env["WEATHER_URL"], {placeholder!r})')
    assert (answer["status"], weather.requests) == (403, [])


@pytest.mark.parametrize("reason", ["the guest has no identity yet", "the identity has expired"])
async def test_a_placeholder_works_only_under_a_live_identity(
    start_shell, policy, weather, caplog, reason
):
    shell = await start_shell(policy)
    if "expired" in reason:
        await shell.run("true")

    shell.send(python('call(env["WEATHER_URL"], env["WEATHER_KEY"])'))

    await eventually(lambda: reason in caplog.text)
    with shell.working():
        assert (shell.denials, weather.requests) == ([reason], [])


@pytest.mark.parametrize("kind", ["missing", "foreign", "earlier", "expired"])
async def test_a_callback_needs_the_guests_own_live_identity(start_shell, kind):
    shell, other = await start_shell(), await start_shell()
    await shell.run("true")
    tokens = {"missing": None, "earlier": shell.guest.identity.token}
    with shell.working(), other.working():
        identity = shell.guest.identity
        tokens |= {"foreign": other.guest.identity.token, "expired": identity.token}
        own, identity.token = identity.token, tokens[kind]
        shell.send("true")  # the guest answers with the token that it was sent
        identity.token = own
        if kind == "expired":
            identity.revoke()
        with pytest.raises(GuestFailed, match="denied a callback"):
            await shell.guest.receive()

    reason = {"missing": "is missing", "expired": "has expired"}.get(kind, "is not this guest's")
    assert shell.denials == [f"the identity {reason}"]
    await shell.guest.exited


@pytest.mark.extended
async def test_a_guest_that_keeps_trying_is_ended(start_shell, policy):
    shell = await start_shell(policy)
    with pytest.raises(GuestFailed, match=f"denied {MAX_DENIALS} times"):
        await shell.python('while True: call(env["WEATHER_URL"])')
    assert len(shell.denials) == MAX_DENIALS


SAVE = {"type": "save", "changes": {"a": "b"}, "task": None, "state": None, "hold": False}
STATE = {"checkpoint_id": "1", "values": {}, "next": [], "hidden": []}
CALL = {"type": "tool-input-available", "key": "0", "toolCallId": "1", "toolName": "look"}
FILE = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,"}
OUTPUT = {"type": "output", "task": "0" * 32, "node": "tools", "chunk": CALL}


@pytest.mark.parametrize(
    ("event", "change"),
    [
        (SAVE, {"thread_id": "another"}),
        (SAVE, {"type": "load"}),
        (SAVE, {"changes": {"a": {"lc": 1, "type": "constructor"}}}),
        (SAVE, {"changes": {"not a key": "b"}}),
        (SAVE, {"hold": "yes"}),
        (SAVE | {"state": STATE}, {"state": STATE | {"caller": "another"}}),
        (OUTPUT, {"task": "1"}),
        (OUTPUT | {"chunk": FILE}, {"chunk": FILE | {"url": "javascript:alert(1)"}}),
        (OUTPUT, {"chunk": CALL | {"providerExecuted": False}}),
        (OUTPUT, {"chunk": CALL | {"clientExecuted": True}}),
        (OUTPUT, {"chunk": CALL | {"type": "tool-approval-request"}}),
    ],
)
def test_a_graphs_callback_can_say_only_what_the_driver_does(event, change):
    assert checked_event(event) == event
    with pytest.raises(Denied):
        checked_event(event | change)
