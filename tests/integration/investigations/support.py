import httpx

from stepwire_temporal import Controls
from stepwire_temporal.loop.findings import REQUEST
from stepwire_temporal.testing.model import ToolCall

APP = "tests.integration.investigations.app"
REFUND = ToolCall("refund", {"order": "7"})


def hold(gate):
    return ToolCall("hold", {"gate": gate})


def on_stop(stack, reason, *replies):
    """Script the closing step of the runs that are stopped for `reason`."""
    return stack.model.on(REQUEST + reason, *replies)


def report(child, text):
    return f"[Report from {child}, not from the user]\n{text}"


def said_by_users(request):
    return [message["content"] for message in request.messages if message["role"] == "user"]


def cards(viewer):
    return [
        part["data"]
        for message in viewer.messages
        for part in message["parts"]
        if part["type"] == "data-child"
    ]


async def controls(stack, client):
    return Controls(client.name, temporal=await stack.temporal_client(), settings=stack.settings)


async def post(stack, route, headers=None, **body):
    async with httpx.AsyncClient(base_url=stack.gateway.url, timeout=60) as http:
        return await http.post(f"/api/{route}", json=body, headers=headers)


async def crash(stack):
    """Kill the newest worker, and start another."""
    await stack.workers[-1].kill()
    await stack.add_worker()


async def ended(client, run_id):
    await client.until(lambda: any(run.id == run_id and run.end for run in client.runs))
    return await client.wait(run_id)
