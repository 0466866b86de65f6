"""The Temporal client of our workers and gateways."""

from datetime import timedelta
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import ConfigurationError, StepwireError
from stepwire.settings import Settings
from stepwire_temporal.runs.plugin import StepwirePlugin
from stepwire_temporal.telemetry import temporal_interceptors


class TemporalUnavailable(StepwireError):
    """Temporal cannot be reached."""


async def connect(settings: Settings | None = None) -> Client:
    """Connect as Temporal's own `TEMPORAL_*` variables and profile file say."""
    try:
        config: dict[str, Any] = {**ClientConfig.load_client_connect_config()}
    except (OSError, RuntimeError) as error:
        raise ConfigurationError(f"Temporal's settings cannot be read: {error}") from None
    address = config.setdefault("target_host", "localhost:7233")
    config["plugins"] = [*config.get("plugins", ()), StepwirePlugin(settings=settings)]
    config["interceptors"] = temporal_interceptors()
    try:
        client = await Client.connect(**config)
    except RuntimeError as error:
        raise TemporalUnavailable(
            f"Cannot reach Temporal at {address}. Start it, or set TEMPORAL_ADDRESS. ({error})"
        ) from None
    await _check_namespace(client)
    return client


async def check_temporal(client: Client) -> None:
    """Raise unless Temporal answers. Its health check is closed to Temporal Cloud's API keys."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    await client.workflow_service.describe_namespace(request, timeout=timedelta(seconds=5))


async def _check_namespace(client: Client) -> None:
    """Connecting succeeds whatever the namespace."""
    try:
        await check_temporal(client)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ConfigurationError(
                f"Temporal has no namespace {client.namespace!r}. Check TEMPORAL_NAMESPACE."
            ) from None


def with_plugin(client: Client, settings: Settings | None = None) -> Client:
    """An application's own client, or else a copy that has the plugin, and so our encryption."""
    config = client.config()
    if any(isinstance(plugin, StepwirePlugin) for plugin in config["plugins"]):
        return client
    config["plugins"] = [*config["plugins"], StepwirePlugin(settings=settings)]
    return Client(**config)
