"""Both spellings of the routes against a plain Agent, with tenants."""

import pytest

from stepwire_temporal.testing.model import Hang
from tests.integration.threads.support import asking, http
from tests.support import texts

pytestmark = pytest.mark.stack(
    "tests.integration.threads.support:agent",
    authorize="tests.integration.threads.support:authorize",
)


async def test_agent_protocols_spelling_and_its_refusals(stack):
    story = stack.model.on("Tell", ["Once", Hang()])
    async with http(stack, "alice") as api:
        thread = (await api.post("/threads")).json()["thread_id"]
        page = await stack.client(thread, headers={"x-user": "alice"})

        def body(text, **more):
            return {"thread_id": thread, **asking(text), **more}

        result = (await api.post("/runs/wait", json=body("Hi", agent_id="agent"))).json()
        assert result["run"]["status"] == "success"
        assert [(m["role"], m["content"]) for m in result["messages"]] == [
            *(("user", "Hi"), ("assistant", "OK."))
        ]
        assert len((await api.get(f"/threads/{thread}/history?limit=5")).json()) == 1

        run = f"/runs/{(await api.post('/runs', json=body('Tell'))).json()['run_id']}"
        await page.until(lambda: texts(page)[-1] == "Once")
        assert (await api.get(run)).json()["status"] == "pending"
        assert (await api.delete(f"/threads/{thread}")).status_code == 409
        oversize = await api.post("/runs", json=body("x" * 70_000, multitask_strategy="interrupt"))
        assert oversize.status_code == 400
        assert (await api.get(run)).json()["status"] == "pending"
        assert not page.runs[-1].cancel_requested
        await api.post("/runs/wait", json=body("Hi", multitask_strategy="interrupt"))
        assert (await api.get(f"{run}/wait")).json()["run"]["status"] == "interrupted"
        assert "event: end" in (await api.get(f"{run}/stream")).text
        assert (await api.post(f"{run}/cancel")).status_code == 409

        async with api.stream("POST", "/runs/stream", json=body("Tell", on_disconnect="cancel")):
            await story.wait_for_request(2)
        await story.requests[1].wait_for_disconnect()

        await stack.worker.kill()
        run = f"/runs/{(await api.post('/runs', json=body('Anyone?'))).json()['run_id']}"
        assert (await api.post(f"{run}/cancel?wait=true")).status_code == 204
        assert (await api.get(run)).json()["status"] == "interrupted"

        await stack.assert_agreement(page)
        before = texts(page)
        for request, status, cause in [
            (api.post("/runs", content="{"), 400, "not JSON"),
            (api.post("/runs", json=[]), 422, "JSON object"),
            (api.post("/runs", json={}), 422, "needs an input"),
            (api.post("/runs", json=body(" ")), 422, "only user messages"),
            (api.post("/runs", json=body("x" * 70_000)), 400, "bytes"),
            (api.post("/runs", json=body("Hi", input={"a": 1})), 422, "no other key"),
            (api.post("/runs", json=body("Hi", webhook="x")), 422, "webhook"),
            (api.post("/runs", json=body("Hi", stream_mode="debug")), 422, "stream_mode"),
            (api.post("/runs", json=body("Hi", thread_id="nowhere")), 404, "no such thread"),
            (api.post("/threads", json={"thread_id": "a b"}), 400, "session name"),
            (api.post("/threads/search", json={"limit": 0}), 422, "limit"),
            (api.get(f"{run}/stream", headers={"last-event-id": "?"}), 422, "Last-Event-ID"),
            (api.patch(f"/threads/{thread}", json={}), 501, "does not serve PATCH"),
            (api.post("/assistants/search", json={}), 501, "does not serve"),
        ]:
            response = await request
            assert (response.status_code, cause in response.json()["error"]) == (status, True), (
                cause
            )
        await stack.assert_agreement(page)
        assert texts(page) == before
        assert len((await api.post("/threads/search")).json()) == 1
