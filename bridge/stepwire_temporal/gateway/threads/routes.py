"""All of the routes, and a clear answer for the rest of the two APIs."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepwire_temporal.app import App, workflow_name
from stepwire_temporal.gateway.auth import Authorizer
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.threads.desk import ThreadApi
from stepwire_temporal.gateway.threads.dialect import StateView
from stepwire_temporal.gateway.threads.run_routes import run_routes
from stepwire_temporal.gateway.threads.thread_routes import thread_routes

PREFIXES = ("/threads", "/runs", "/assistants", "/agents", "/store")

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def protocol_routes(app: App, assistant_id: str, backend: Backend, door: Authorizer) -> list[Route]:
    desk = ThreadApi(backend, door, _dialect(app), assistant_id)
    rest = [Route(prefix + "{rest:path}", _not_served, methods=_METHODS) for prefix in PREFIXES]
    return [*thread_routes(desk), *run_routes(desk), *rest]


def _dialect(app: App) -> StateView:
    if workflow_name(app.workflow) != "stepwire.graph":
        return StateView()
    from stepwire_temporal.adapters.langgraph.dialect import GraphStateView

    return GraphStateView()


async def _not_served(request: Request) -> Response:
    raise HTTPException(
        501,
        f"stepwire does not serve {request.method} {request.url.path[:200]}. It can create, get, "
        "search and delete threads, read their state and history, and create, list, get, wait "
        "for, stream and cancel runs.",
    )
