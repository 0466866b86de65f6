"""Both clients obey `Retry-After`, and neither repeats a POST that was turned down."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from stepwire import GatewayError
from tests.e2e.client_js.driver import ClientError

pytestmark = pytest.mark.asyncio(loop_scope="module")


def turning_down(route, times, status, retry_after):
    return {"x-turn-down": f"{route} {times} {status} {retry_after}"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("status", "as_date", "kind"),
    [(429, False, "refused"), (429, True, "refused"), (503, False, "unreachable")],
)
async def test_a_long_wait_is_left_to_the_caller(
    stack, connect, shared_journal, status, as_date, kind
):
    date = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    headers = turning_down("chat", 99, status, date if as_date else 3600)
    typescript, python = await connect(headers=headers), await stack.client(headers=headers)

    with pytest.raises(ClientError, match=f"{kind}: Not now."):
        await typescript.send("Hi")
    with pytest.raises(GatewayError, match=r"Not now.*try again in 3,") as caught:
        await python.send("Hi")

    state = await typescript.until(lambda state: "error" in state["messages"][0])
    assert state["messages"][0]["error"]["retryAfter"] == pytest.approx(3600, abs=60)
    assert caught.value.retry_after == pytest.approx(3600, abs=60)
    assert [len(shared_journal.entries(each.name)) for each in (typescript, python)] == [1, 1]


@pytest.mark.parametrize(("route", "status"), [("chat", 503), ("token", 429)])
async def test_a_short_wait_is_waited_out(stack, connect, shared_journal, route, status):
    async def converse(join):
        client = await join(headers=turning_down(route, 1, status, 1))
        await client.send("Hi")
        return client.name

    for name in await asyncio.gather(converse(connect), converse(stack.client)):
        first, second = (entry["at"] for entry in shared_journal.entries(name)[:2])
        assert second - first >= 1


@pytest.mark.extended
async def test_a_message_outlasts_a_proxy_that_has_no_server(stack, connect, shared_journal):
    async def converse(join):
        client = await join(headers=turning_down("chat", 7, 502, 0))
        await client.send("Hi")
        return client.name

    for name in await asyncio.gather(converse(connect), converse(stack.client)):
        first, *_, last = (entry["at"] for entry in shared_journal.entries(name)[:8])
        assert last - first > 10
