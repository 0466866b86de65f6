"""The two routes that every client uses."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stepwire.channel.tokens import caller_token
from stepwire.errors import Refused
from stepwire.fold.rules import WITHDRAWN
from stepwire.sessions.agent.invocation import Invocation, find_input
from stepwire.settings import relay_origin
from stepwire.wire.events import Answer, Cancel, ClientEvent, Input
from stepwire.wire.identity import Caller, Right
from stepwire_temporal.gateway.auth import Authorizer, require, session_in_query
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.http import read_json


def chat_routes(backend: Backend, door: Authorizer) -> list[Route]:
    public_url = backend.pool.settings.public_relay_url
    public_url = public_url and relay_origin(public_url)

    async def token(request: Request) -> Response:
        session_name = session_in_query(request)
        caller = await door.admit(request, session_name)
        issued = caller_token(backend.pool.access, caller, session_name)
        if issued.relay_url and public_url:
            issued = replace(issued, relay_url=public_url)
        # A stock client never POSTs its cancel, so this may be all that we hear of it.
        backend.watcher.watch(session_name)
        return JSONResponse(issued.to_json(), headers={"Cache-Control": "no-store"})

    async def chat(request: Request) -> Response:
        invocation = Invocation.from_json(await read_json(request))
        caller = await door.admit(request, invocation.session_name)
        async with backend.pool.feed(invocation.session_name) as feed:
            event = await find_input(feed, invocation.input_event_id)
            require(caller, _right_for(event, caller))
            if isinstance(event, Input) and event.message_id in feed.conversation.state.withdrawn:
                raise Refused(WITHDRAWN)
            planned = await backend.act(feed, event)
            if planned and planned.waiting:  # no closing follows, and the rest may take days
                await feed.save()
        if planned is None:
            return JSONResponse({"runId": None, "invocationId": None})
        ids = {"runId": planned.run_id, "invocationId": planned.invocation_id}
        return JSONResponse(ids, 202 if planned.waiting else 200)

    return [Route("/api/token", token), Route("/api/chat", chat, methods=["POST"])]


def _right_for(event: ClientEvent, caller: Caller) -> Right:
    if isinstance(event, Answer):
        # Which right a result takes depends on its call, and the rules have seen to that.
        is_result = event.decision in ("result", "error")
        return "send" if is_result and "approve" not in caller.rights else "approve"
    return "cancel" if isinstance(event, Cancel) else "send"
