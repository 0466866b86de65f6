"""With the rights of a Temporal Cloud API key, which holds for one namespace only."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from temporalio.client import Client
from temporalio.service import RPCError

from stepwire_temporal.devtools.servers import LOOPBACK, http_url, reserve_port

WORKFLOW_SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
OF_THE_CLUSTER = ("GetClusterInfo", "ListNamespaces", "RegisterNamespace", "GetSearchAttributes")
DENIAL = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-status", "7"),
    ("grpc-message", "Request unauthorized."),
]


class Cloud:
    """Passes gRPC calls on to a real server, but for those that such a key may not make."""

    def __init__(self, address):
        self.address = address
        self.key = "a-temporal-key"

    def allows(self, headers):
        path, has_key = headers[":path"], headers.get("authorization") == f"Bearer {self.key}"
        return has_key and path.startswith(WORKFLOW_SERVICE) and not path.endswith(OF_THE_CLUSTER)

    async def serve(self, reader, writer):
        back_reader, back_writer = await asyncio.open_connection(*self.address.split(":"))
        front, back = (H2Connection(H2Configuration(side, "utf-8")) for side in (False, True))
        passed = set()  # a call keeps its stream's id on both connections

        def relay(event, source, sink):
            if isinstance(event, events.DataReceived):
                source.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if isinstance(event, events.RequestReceived):
                if not self.allows(dict(event.headers)):
                    return source.send_headers(event.stream_id, DENIAL, end_stream=True)
                passed.add(event.stream_id)
            if getattr(event, "stream_id", None) not in passed:
                return None
            ends = bool(getattr(event, "stream_ended", None))
            if hasattr(event, "headers"):
                sink.send_headers(event.stream_id, event.headers, end_stream=ends)
            elif isinstance(event, events.DataReceived):
                sink.send_data(event.stream_id, event.data, end_stream=ends)
            elif isinstance(event, events.StreamReset):
                sink.reset_stream(event.stream_id)
            return None

        async def pump(stream, source, sink):
            with suppress(OSError):
                while data := await stream.read(65536):
                    for event in source.receive_data(data):
                        with suppress(ProtocolError):  # the other side has given the call up
                            relay(event, source, sink)
                    writer.write(front.data_to_send())
                    back_writer.write(back.data_to_send())
            writer.close()
            back_writer.close()

        front.initiate_connection()
        back.initiate_connection()
        await asyncio.gather(pump(reader, front, back), pump(back_reader, back, front))


async def test_workers_and_gateways_are_ready_until_the_key_is_revoked(start_stack):
    stack = await start_stack("tests.apps.own:app", workers=0, gateways=0)
    cloud = Cloud(stack.temporal.address)
    server = await asyncio.start_server(cloud.serve, LOOPBACK, 0)
    address = f"{LOOPBACK}:{server.sockets[0].getsockname()[1]}"
    env = {"TEMPORAL_ADDRESS": address, "TEMPORAL_API_KEY": cloud.key, "TEMPORAL_TLS": "false"}
    temporal = await Client.connect(address, api_key=cloud.key, tls=False)
    with pytest.raises(RPCError, match="Request unauthorized"):
        await temporal.service_client.check_health()

    with reserve_port() as port:
        worker, gateway = await asyncio.gather(
            stack.add_worker(f"--monitor-port={port}", env=env), stack.add_gateway(env=env)
        )

        async def readiness():
            async with httpx.AsyncClient() as http:
                urls = (http_url(LOOPBACK, port), gateway.url)
                return [(await http.get(f"{url}/readyz")).status_code for url in urls]

        assert await readiness() == [200, 200]
        assert "Cannot tell whether another app" not in worker.log
        cloud.key = "the-next-key"
        assert await readiness() == [503, 503]
    server.close()
