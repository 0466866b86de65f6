"""The gateway with the chat page beside it, as `stepwire dev` serves them."""

import sys

from starlette.types import Receive, Scope, Send

from benchmarks.servers.agent_worker import agent
from stepwire_temporal import Gateway
from stepwire_temporal.cli.running import announce, run_until_stopped
from stepwire_temporal.cli.services import web_service
from stepwire_temporal.devtools.servers import LOOPBACK, listen
from stepwire_temporal.page import page_app

gateway = Gateway(agent, allow_anonymous=True)
page = page_app(model=agent.model, scripted=False, temporal_ui="", starters=[])


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    is_page = scope["type"] == "http" and not scope["path"].startswith("/api/")
    await (page if is_page else gateway)(scope, receive, send)


if __name__ == "__main__":
    run_until_stopped(announce(web_service(app, listen(LOOPBACK, int(sys.argv[1]))), "ready"))
