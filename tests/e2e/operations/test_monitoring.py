"""Metrics, logs, traces, readiness and drain, from the processes as an operator starts them."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from stepwire_temporal.devtools.servers import reserve_port
from stepwire_temporal.testing.model import Gate, HttpError, Usage
from tests.support import attempts, eventually, history_events, texts

pytestmark = pytest.mark.stack("tests.apps.agents:agent", workers=0, gateways=0)


@pytest.fixture
async def http():
    async with httpx.AsyncClient(base_url="http://127.0.0.1", verify=False) as client:
        yield client


@pytest.fixture
def ports():
    with reserve_port() as first, reserve_port() as second:
        yield first, second


async def metrics(http, port):
    text = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_metrics_and_json_logs_tell_of_each_attempt(stack, http, ports):
    logging = {"STEPWIRE_LOG_FORMAT": "json", "STEPWIRE_LOG_LEVEL": "info"}
    worker = await stack.add_worker(f"--monitor-port={ports[0]}", env=logging)
    gateway = await stack.add_gateway(f"--monitor-port={ports[1]}")
    stack.model.on("Hi", HttpError(500), ["Hello.", Usage(7, 3)])
    client = await stack.client()

    run = await client.wait(await client.send("Hi"))
    await history_events(stack, run.id)

    counts = await metrics(http, ports[0])
    assert counts["stepwire_step_attempt_seconds_count", "stepwire.agent.infer", "failed"] == 1
    assert counts["stepwire_step_attempt_seconds_count", "stepwire.agent.infer", "complete"] == 1
    assert counts["stepwire_model_tokens_total", "output"] == 3
    assert counts["stepwire_runs_closed_total", "complete"] == 1
    assert counts["stepwire_steps_active",] == 0
    counts = await metrics(http, ports[1])
    assert counts["stepwire_gateway_request_seconds_count", "/api/chat", "200"] == 1
    assert (await http.get(f"{gateway.url}/metrics")).status_code == 404

    lines = [json.loads(line) for line in worker.log.splitlines() if "Worker ready" not in line]
    ours = [line for line in lines if line.get("run_id") == run.id]
    assert [line.get("status") for line in ours] == ["failed", None, "complete", "complete"]
    assert ours[1]["reference"] in ours[1]["message"]
    assert {line["session"] for line in ours} == {client.name}


@pytest.mark.extended
async def test_readiness_follows_the_channel_and_a_drain_finishes_the_step(stack, http, ports):
    worker = await stack.add_worker(f"--monitor-port={ports[0]}", "--drain=2m")
    gateway = await stack.add_gateway()
    probes = [f"http://127.0.0.1:{ports[0]}/readyz", f"{gateway.url}/readyz"]

    async def until_status(status, urls):
        for url in urls:
            while (await http.get(url, timeout=30)).status_code != status:
                await asyncio.sleep(0.02)

    await until_status(200, probes)
    await stack.relay.kill()
    await until_status(503, probes)
    await stack.relay.start()
    await until_status(200, probes)

    gate = Gate()
    stack.model.on("Hi", ["Almost ", gate, "done."])
    client = await stack.client()
    run_id = await client.send("Hi")
    await gate.reached()
    stopping = asyncio.create_task(worker.stop())
    await until_status(503, probes[:1])
    await stack.add_worker()
    gate.open()

    assert await stopping == 0
    assert attempts(await client.wait(run_id)) == [["complete"]]
    assert texts(client) == ["Hi", "Almost done."]


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.extended
async def test_one_trace_runs_from_the_post_through_each_attempt(stack, collector):
    url, spans = collector
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    await stack.add_worker(env=tracing)
    await stack.add_gateway(env=tracing)
    stack.model.on("Hi", HttpError(500, "Over org-42's limit"), "Hello.")
    trace_id = "ab" * 16
    client = await stack.client(headers={"traceparent": f"00-{trace_id}-{'cd' * 8}-01"})

    await client.wait(await client.send("Hi"))

    def lineages():
        by_id = {span.span_id: span for span in spans if span.trace_id.hex() == trace_id}
        found = []
        for span in [span for span in by_id.values() if span.name == "stepwire.step"]:
            facts = {item.key: item.value for item in span.attributes}
            while span.parent_span_id in by_id:
                span = by_id[span.parent_span_id]
            found.append((facts["stepwire.status"].string_value, span.name))
        return sorted(found)

    expected = [("complete", "POST /api/chat"), ("failed", "POST /api/chat")]
    await eventually(lambda: lineages() == expected)
    assert "ModelError" in str(spans)
    assert "org-42" not in str(spans)


async def test_a_library_s_warning_does_not_show_a_secret(stack, collector):
    url, _ = collector
    mistyped = "x-api-key: fake-collector-password"

    gateway = await stack.add_gateway(
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_HEADERS": mistyped}
    )

    assert "[redacted]" in gateway.log
    assert "fake-collector-password" not in gateway.log
