"""The least that the stock TypeScript stack can run on: no keys, no rules and no disk.

The peer is measured on this and on stepwire's relay, and keeps its better figure.
"""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

import msgpack
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from stepwire.relay.attachment import ALL_MODES
from stepwire.relay.protocol import Op
from stepwire.relay.records import START, Clock, position_text
from stepwire.wire.message import Action

Json = dict[str, Any]


@dataclass(eq=False)
class Client:
    socket: WebSocket
    binary: bool

    async def send(self, frame: Json) -> None:
        if self.binary:
            await self.socket.send_bytes(msgpack.packb(frame))
        else:
            await self.socket.send_text(orjson.dumps(frame).decode())

    async def receive(self) -> Json:
        if self.binary:
            return msgpack.unpackb(await self.socket.receive_bytes())
        return orjson.loads(await self.socket.receive_text())


@dataclass
class Channel:
    stored: dict[str, Json] = field(default_factory=dict)
    clients: set[Client] = field(default_factory=set)

    def store(self, message: Json, serial: str) -> Json:
        """Keep a new message or a change, and return what subscribers get."""
        version = {"serial": serial, "timestamp": int(time.time() * 1000)}
        if not message.get("action"):
            self.stored[serial] = {**message, **version, "action": 0, "version": version}
            return self.stored[serial]
        known = self.stored[message["serial"]]
        change = {**known, **message, "version": version}
        before = known.get("data", "") if message["action"] == Action.APPEND else ""
        whole = {"action": Action.UPDATE, "data": before + message.get("data", "")}
        self.stored[message["serial"]] = change | whole
        return change


_clock = Clock()
_channels: defaultdict[str, Channel] = defaultdict(Channel)


async def _act(client: Client, frame: Json) -> None:
    name, position = frame.get("channel", ""), position_text(_clock.after(START))
    channel, about = _channels[name], {"channel": name, "channelSerial": position}
    match frame["action"]:
        case Op.ATTACH:
            channel.clients.add(client)
            await client.send({"action": Op.ATTACHED, **about, "flags": ALL_MODES})
        case Op.DETACH:
            channel.clients.discard(client)
            await client.send({"action": Op.DETACHED, "channel": name})
        case Op.MESSAGE:
            serials = [f"{position}:{index:03d}" for index in range(len(frame["messages"]))]
            messages = list(map(channel.store, frame["messages"], serials))
            for subscriber in tuple(channel.clients):
                await subscriber.send({"action": Op.MESSAGE, **about, "messages": messages})
            receipt = {"msgSerial": frame["msgSerial"], "count": 1, "res": [{"serials": serials}]}
            await client.send({"action": Op.ACK, **receipt})
        case Op.CLOSE:
            await client.send({"action": Op.CLOSED})


async def _realtime(socket: WebSocket) -> None:
    await socket.accept()
    client, key = Client(socket, socket.query_params.get("format") == "msgpack"), uuid4().hex
    details = {"connectionKey": key, "maxMessageSize": 65536, "maxIdleInterval": 0}
    await client.send({"action": Op.CONNECTED, "connectionId": key, "connectionDetails": details})
    names = set()
    try:
        while True:
            frame = await client.receive()
            names.add(frame.get("channel", ""))
            await _act(client, frame)
    except WebSocketDisconnect:
        pass
    finally:
        for name in names:
            _channels[name].clients.discard(client)


async def _history(request: Request) -> Response:
    query, stored = dict(request.query_params), _channels[request.path_params["name"]].stored
    below = query.get("cursor") or query.get("from_serial") or "~"
    limit = int(query.get("limit", 100))
    serials = [serial for serial in reversed(stored) if serial < below]
    links = [f'<./messages?{urlencode(query)}>; rel="first"']
    if len(serials) > limit:
        following = urlencode(query | {"cursor": serials[limit - 1]})
        links.append(f'<./messages?{following}>; rel="next"')
    page = msgpack.packb([stored[serial] for serial in serials[:limit]])
    return Response(page, headers={"Link": ", ".join(links)}, media_type="application/x-msgpack")


async def _load(request: Request) -> Response:
    """Take a conversation that was written elsewhere, oldest message first."""
    messages = orjson.loads(await request.body())
    _channels[request.path_params["name"]].stored = {each["serial"]: each for each in messages}
    return Response()


app = Starlette(
    routes=[
        WebSocketRoute("/", _realtime),
        Route("/channels/{name}/messages", _history),
        Route("/channels/{name}", _load, methods=["PUT"]),
    ]
)

if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), access_log=False, ws_per_message_deflate=False)
