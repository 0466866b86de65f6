"""Where channels are kept."""

from pathlib import Path

from stepwire.errors import ConfigurationError
from stepwire.relay.stores.base import Store
from stepwire.relay.stores.sqlite import SqliteStore


async def open_store(url: str) -> Store:
    """Open the store that a URL names. No error quotes the URL, which may hold a password."""
    if url.startswith("sqlite:///"):
        path, _, option = url.removeprefix("sqlite:///").partition("?")
        if path in ("", ":memory:") or option not in ("", "synchronous=full"):
            raise ConfigurationError(
                "An SQLite store URL is sqlite:///FILE, optionally with ?synchronous=full."
            )
        return await SqliteStore.open(Path(path).expanduser(), sync_each_commit=bool(option))
    if url.startswith(("redis://", "rediss://")):
        try:
            from stepwire.relay.stores.redis import RedisStore
        except ModuleNotFoundError as error:
            raise ConfigurationError(
                "A Redis store needs: pip install 'stepwire[redis]'"
            ) from error
        return await RedisStore.open(url)
    raise ConfigurationError("The store URL must start with sqlite:/// or redis://.")
