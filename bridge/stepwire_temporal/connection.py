"""The Temporal client of our workers and gateways."""

from typing import Any

from temporalio.client import Client
from temporalio.envconfig import ClientConfig

from stepwire.errors import StepwireError
from stepwire.settings import Settings
from stepwire_temporal.operations.tracing import temporal_interceptors
from stepwire_temporal.runs.plugin import StepwirePlugin


class TemporalUnavailable(StepwireError):
    """Temporal cannot be reached."""


async def connect(settings: Settings | None = None) -> Client:
    """Connect as Temporal's own `TEMPORAL_*` variables and profile file say."""
    config: dict[str, Any] = {**ClientConfig.load_client_connect_config()}
    address = config.setdefault("target_host", "localhost:7233")
    config["plugins"] = [*config.get("plugins", ()), StepwirePlugin(settings=settings)]
    config["interceptors"] = temporal_interceptors()
    try:
        return await Client.connect(**config)
    except RuntimeError as error:
        raise TemporalUnavailable(
            f"Cannot reach Temporal at {address}. Start it, or set TEMPORAL_ADDRESS. ({error})"
        ) from None
