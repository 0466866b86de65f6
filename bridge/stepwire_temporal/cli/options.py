"""The options that commands share, and how their values are read."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from stepwire_temporal.devtools.ports import LOOPBACK, http_url

DEFAULT_PORT = 8000
DEFAULT_URL = http_url(LOOPBACK, DEFAULT_PORT)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_duration(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not match or not float(match[1]):
        raise BadParameter(f"{text!r} is not a duration, like 90m, 72h or 30d.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def parse_origin(url: str) -> str:
    """The origin of the page at `url`, as a browser would spell it."""
    match = re.fullmatch(
        r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?#].*)?", url.strip().lower()
    )
    if not match:
        raise BadParameter(f"{url!r} is not a page's address, like http://localhost:5173.")
    scheme, host, port = match[1], match[2], match[3] or ""
    return f"{scheme}://{host}{port}".removesuffix(":443" if scheme == "https" else ":80")


APP_HELP = "An Agent or App, as module:attribute or file.py:attribute."
AppName = Annotated[str, Argument(metavar="APP", help=APP_HELP)]
Port = Annotated[int, Option(min=1, max=65535, metavar="PORT", help="The port to listen on.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")]
Model = Annotated[
    str | None, Option(metavar="NAME", help="A litellm model, in place of the agent's own.")
]
TaskQueue = Annotated[
    str | None, Option(metavar="NAME", help="A task queue, in place of the app's own.")
]
MonitorPort = Annotated[
    int | None,
    Option(min=1, max=65535, metavar="PORT", help="Serve /metrics, /healthz and /readyz here."),
]
Sandbox = Annotated[
    Path | None, Option(metavar="POLICY", help="Run APP, a graph, confined by this TOML file.")
]
GatewayOrKey = Annotated[
    str | None,
    Option(help=f"The gateway. By default, the key in the environment, or else {DEFAULT_URL}."),
]
HeaderLines = Annotated[
    list[str] | None,
    Option(
        "--header",
        "-H",
        metavar="LINE",
        help="'Name: value', sent to the gateway. May be repeated.",
    ),
]


def gateway_or_key(url: str | None) -> str | None:
    has_key = os.environ.get("STEPWIRE_KEY") or os.environ.get("ABLY_API_KEY")
    return url or (None if has_key else DEFAULT_URL)


def parse_headers(lines: list[str] | None) -> dict[str, str]:
    headers = {}
    for line in lines or []:
        match = re.fullmatch(r"([\w-]+) *:([ -~]*)", line.strip(), re.ASCII)
        if not match:
            # The line itself may hold a secret.
            raise BadParameter("write it as 'Name: value', in ASCII.", param_hint="--header")
        headers[match[1]] = match[2].strip()
    return headers
