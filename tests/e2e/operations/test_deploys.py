"""Temporal's own connection settings, and build ids."""

import asyncio
import ssl
import subprocess
from contextlib import suppress

import hpack
import pytest
import trustme
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.service import RPCError

from stepwire import StepwireError
from stepwire_temporal.app import default_build_id
from stepwire_temporal.testing.model import Gate, ToolCall
from tests.support import texts

pytestmark = pytest.mark.stack("tests.apps.agents:agent", workers=0, gateways=0)


@pytest.fixture
async def secure_front(stack, tmp_path):
    """Stands where Temporal Cloud would: TLS, with a client certificate, in front of the server."""
    authority, first_requests = trustme.CA(), []
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("localhost").configure_cert(context)
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("worker.test")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "client.key")

    async def copy(source, sink):
        with suppress(OSError):
            while data := await source.read(65536):
                sink.write(data)
        sink.close()

    async def serve(reader, writer):
        back_reader, back_writer = await asyncio.open_connection(*stack.temporal.address.split(":"))
        answering = asyncio.create_task(copy(back_reader, writer))
        back_writer.write(await reader.readexactly(24))  # HTTP/2's preface
        while True:
            head = await reader.readexactly(9)
            body = await reader.readexactly(int.from_bytes(head[:3]))
            back_writer.write(head + body)
            if head[3] == 1:  # a HEADERS frame
                first_requests.append(dict(hpack.Decoder().decode(body)))
                break
        await asyncio.gather(copy(reader, back_writer), answering)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    env = {
        "TEMPORAL_ADDRESS": f"127.0.0.1:{server.sockets[0].getsockname()[1]}",
        "TEMPORAL_TLS": "true",
        "TEMPORAL_TLS_SERVER_NAME": "localhost",
        "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(tmp_path / "ca.pem"),
    }
    yield env, first_requests
    server.close()


async def test_a_client_certificate_and_an_api_key_reach_temporal(stack, secure_front, tmp_path):
    env, first_requests = secure_front
    with pytest.raises(StepwireError, match="Cannot reach Temporal"):
        await stack.add_worker(env=env)

    env |= {
        "TEMPORAL_TLS_CLIENT_CERT_PATH": str(tmp_path / "client.pem"),
        "TEMPORAL_TLS_CLIENT_KEY_PATH": str(tmp_path / "client.key"),
        "TEMPORAL_API_KEY": "a-temporal-key",
    }
    await stack.add_worker(env=env)
    await stack.add_gateway(env=env)
    client = await stack.client()

    assert (await client.wait(await client.send("Hi"))).status == "complete"
    assert {headers["authorization"] for headers in first_requests} == {"Bearer a-temporal-key"}


@pytest.mark.extended
async def test_a_versioned_workflow_stays_on_its_build(stack, journal):
    temporal = await stack.temporal_client()

    async def release(build_id):
        worker = await stack.add_worker(f"--build-id={build_id}", "--versioned")
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace="default", deployment_name=stack.task_queue, build_id=build_id
        )
        while True:  # until the server has heard of the worker
            with suppress(RPCError):
                await temporal.workflow_service.set_worker_deployment_current_version(request)
                return worker
            await asyncio.sleep(0.1)

    old = await release("one")
    await stack.add_gateway()
    gate = Gate()
    stack.model.on("Early", [gate, ToolCall("lookup", {"key": "early"})], "Done.")
    stack.model.on("Late", ToolCall("lookup", {"key": "late"}), "Done.")
    client = await stack.client()
    run_id = await client.send("Early")
    await gate.reached()

    new = await release("two")
    while journal.entries("lookup")[-1:] == [] or journal.entries("lookup")[-1]["pid"] != new.pid:
        other = await stack.client()  # the new routing takes a moment to spread
        await other.wait(await other.send("Late"))
    gate.open()
    await client.wait(run_id)

    assert texts(client) == ["Early", "Done."]
    last = journal.entries("lookup")[-1]
    assert (last["key"], last["pid"]) == ("early", old.pid)


@pytest.mark.extended
def test_the_default_build_id_is_the_commit_or_else_a_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert default_build_id("trustme.anything") == f"trustme-{trustme.__version__}"
    assert default_build_id("no_such_package").startswith("stepwire-")

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True)

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message=First")
    assert default_build_id("trustme") == git("rev-parse", "HEAD")[:12]
