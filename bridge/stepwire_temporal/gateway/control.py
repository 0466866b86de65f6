"""Routes for a steer and for a stop with findings. Both answer once the workflow has."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stepwire.errors import InvalidInput
from stepwire_temporal.gateway.auth import Authorizer
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.http import read_json
from stepwire_temporal.loop import requests


def control_routes(backend: Backend, door: Authorizer) -> list[Route]:
    async def steer(request: Request) -> Response:
        body = await _body(request)
        caller = await door.admit(request, body["sessionName"], "send")
        starter = await backend.starter()
        async with backend.pool.feed(body["sessionName"]) as feed:
            await feed.refresh()
            message = await requests.steer(
                starter.temporal,
                feed,
                body.get("text"),
                run_id=body.get("runId"),
                message_id=body.get("messageId"),
                by=caller.client_id,
            )
        return JSONResponse({"runId": message.run_id, "messageId": message.message_id})

    async def stop(request: Request) -> Response:
        body = await _body(request)
        caller = await door.admit(request, body["sessionName"], "cancel")
        starter = await backend.starter()
        async with backend.pool.feed(body["sessionName"]) as feed:
            await feed.refresh()
            run, workflow_id = await requests.stop(
                starter.temporal,
                feed,
                body.get("reason"),
                run_id=body.get("runId"),
                by=caller.id,
                task_queue=starter.task_queue,
            )
            if body.get("wait") is not True:
                return JSONResponse({"runId": run.id}, 202)
            findings = await requests.findings_of(starter.temporal, feed, run.id, workflow_id)
        return JSONResponse({"runId": run.id, "findings": findings.text if findings else None})

    return [
        Route("/api/steer", steer, methods=["POST"]),
        Route("/api/stop", stop, methods=["POST"]),
    ]


async def _body(request: Request) -> dict[str, Any]:
    body = await read_json(request)
    if not (isinstance(body, dict) and isinstance(body.get("sessionName"), str)):
        raise InvalidInput("The body must be a JSON object with a string sessionName.")
    for name in ("runId", "messageId"):
        if body.get(name) is not None and not (isinstance(body[name], str) and body[name]):
            raise InvalidInput(f"{name} must be a string that is not empty, or be left out.")
    return body
