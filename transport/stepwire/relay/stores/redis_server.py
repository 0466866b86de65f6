"""The Redis server's own settings and files. A managed one may refuse any of these commands."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any

from redis.exceptions import NoPermissionError, ResponseError

from stepwire.errors import ConfigurationError
from stepwire.relay.stores.base import StoreUnavailable

logger = logging.getLogger("stepwire.relay")

_POLL_S = 0.05
_BUSY = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")


async def require_persistence(redis: Any, is_durable: bool) -> None:
    """Raise if the server would lose what it has acknowledged. `is_durable` vouches for crashes."""
    info = await _unless_refused(redis.info())
    config = await _config(redis, "appendonly", "appendfsync", "maxmemory-policy")
    policy = info.get("maxmemory_policy") or config.get("maxmemory-policy", "")
    faults = []
    if not is_durable and (info.get("aof_enabled") == 0 or config.get("appendonly") == "no"):
        faults.append(
            "It has no append-only file, so a crash would lose acknowledged messages: "
            "set `appendonly yes` and `appendfsync always`. If it is durable by other means, "
            "as MemoryDB is, add `?durable=true` to the store's URL."
        )
    if policy.startswith("allkeys"):  # the others evict only keys that expire, and ours never do
        faults.append(
            f"Its policy {policy} evicts conversations when memory is full: "
            "set `maxmemory-policy noeviction`."
        )
    if faults:
        raise ConfigurationError(" ".join(["The Redis server is not safe as a store.", *faults]))
    if not is_durable and config.get("appendfsync", "always") != "always":
        logger.warning(
            "The Redis server can lose its last writes in a crash: set `appendfsync always`."
        )


async def rewrite_files(redis: Any) -> None:
    """Have the server write its append-only file and its snapshot anew, from what it now holds."""
    try:
        await _run_in_background(redis, "BGREWRITEAOF", "aof_last_bgrewrite_status")
        info, config = await redis.info("persistence"), await _config(redis, "save")
        if config.get("save") != "" or info.get("rdb_saves"):
            await _run_in_background(redis, "BGSAVE", "rdb_last_bgsave_status")
    except ResponseError as error:
        if not (isinstance(error, NoPermissionError) or "unknown command" in str(error)):
            raise
        logger.warning("Deleted text stays in the Redis server's files for now: %s", error)


async def _run_in_background(redis: Any, command: str, status: str) -> None:
    await _until_idle(redis)  # a rewrite that is under way may have begun before the deletion
    await redis.execute_command(command)
    if (await _until_idle(redis)).get(status, "ok") != "ok":
        raise StoreUnavailable(f"{command} failed; the server's log has the cause")


async def _until_idle(redis: Any) -> dict[str, Any]:
    while True:
        info: dict[str, Any] = await redis.info("persistence")
        if not any(map(info.get, _BUSY)):
            return info
        await asyncio.sleep(_POLL_S)


async def _config(redis: Any, *names: str) -> dict[str, str]:
    config = {}
    for name in names:  # Redis 6 takes one at a time
        config.update(await _unless_refused(redis.config_get(name)))
    return config


async def _unless_refused(command: Awaitable[dict[str, Any]]) -> dict[str, Any]:
    try:
        return await command
    except ResponseError:
        return {}
