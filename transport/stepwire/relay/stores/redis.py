"""The store that several relays share: Redis or Valkey, with a stream as each channel's log.

stepwire:log:NAME        stream   the records
stepwire:tip:NAME        hash     head, settled and saved
stepwire:messages:NAME   hash     bodies by serial
stepwire:order:NAME      zset     the serials, sorted as text
stepwire:ids:NAME        hash     serials by publisher's id
stepwire:channels        zset     names, by the time of their oldest message
stepwire:untrimmed       zset     names, by the time of their oldest record
stepwire:meta            hash     format, floor, and the counts erasures and scrubbed
"""

import asyncio
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from stepwire.errors import ConfigurationError
from stepwire.relay.records import spell
from stepwire.relay.stores import redis_scripts as scripts
from stepwire.relay.stores.base import FORMAT_VERSION, Commit, Listener, StoreUnavailable, Tip
from stepwire.relay.stores.redis_server import require_persistence, rewrite_files

_META = "stepwire:meta"
_CHANNELS = "stepwire:channels"
_UNTRIMMED = "stepwire:untrimmed"
_TOPIC = "stepwire:tip:"
_CONNECTIONS = 32
_TIMEOUT_S = 5
_RECONNECT_S = 0.2


def _keys(channel: str) -> list[str]:
    own = [f"stepwire:{kind}:{channel}" for kind in ("tip", "log", "messages", "order", "ids")]
    return [*own, _CHANNELS, _UNTRIMMED, _META]


class RedisStore:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._scripts = {
            each: redis.register_script(scripts.PRELUDE + each) for each in scripts.ALL
        }
        self._listeners: dict[str, Listener] = {}
        self._changed_watches: asyncio.Queue[str] = asyncio.Queue()
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def open(cls, url: str) -> Self:
        address, _, query = url.partition("?")
        options = dict(parse_qsl(query))
        if (durable := options.pop("durable", "false")) not in ("true", "false"):
            raise ConfigurationError("In a Redis store's URL, durable is true or false.")
        try:
            pool = BlockingConnectionPool.from_url(
                f"{address}?{urlencode(options)}",
                max_connections=_CONNECTIONS,
                timeout=_TIMEOUT_S,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                protocol=2,
                # A commit that was sent again would find the head moved, by itself.
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            raise ConfigurationError(
                "A Redis store URL is redis://[:PASSWORD@]HOST:PORT/DB."
            ) from None
        store = cls(Redis.from_pool(pool))
        try:
            await store._check_server(is_durable=durable == "true")
        except BaseException:
            await store.close()
            raise
        return store

    async def tip(self, channel: str) -> Tip:
        return Tip(*(int(each or 0) for each in await self._run(scripts.TIP, channel)))

    async def commit(self, channel: str, commit: Commit) -> bool:
        records = [(spell(position), body) for position, body in commit.records]
        sections = (records, commit.messages.items(), commit.ids.items())
        stored = await self._run(
            scripts.COMMIT,
            channel,
            spell(commit.after),
            spell(commit.settled) if commit.settled else "",
            commit.saved or "",
            *map(len, sections),
            *chain.from_iterable(chain(*sections)),
        )
        return bool(stored)

    async def records(
        self, channel: str, above: int, below: int, limit: int, *, backwards: bool = False
    ) -> list[bytes]:
        read = self._redis.xrevrange if backwards else self._redis.xrange
        entries = await self._ask(
            read(_keys(channel)[1], min=above + 1, max=below - 1, count=limit)
        )
        return [fields[b"body"] for _, fields in entries]

    async def messages(
        self, channel: str, above: str, below: str, limit: int, *, backwards: bool = False
    ) -> list[bytes]:
        span = ("ZREVRANGEBYLEX", below, above) if backwards else ("ZRANGEBYLEX", above, below)
        return list(await self._run(scripts.MESSAGES, channel, *span, limit))

    async def message(self, channel: str, serial: str) -> bytes | None:
        body: bytes | None = await self._ask(self._redis.hget(_keys(channel)[2], serial))
        return body

    async def serials(self, channel: str, ids: Sequence[str]) -> dict[str, str]:
        found = await self._ask(self._redis.hmget(_keys(channel)[4], ids))
        return {each: serial.decode() for each, serial in zip(ids, found, strict=True) if serial}

    async def saved(self, channel: str) -> str:
        serial: bytes = await self._run(scripts.SAVED, channel)
        return serial.decode()

    async def begun_before(self, position: int) -> list[str]:
        return await self._older_than(_CHANNELS, position)

    async def expire(self, channel: str, below: int) -> None:
        await self._run(scripts.EXPIRE, channel, spell(below))
        await self._run(scripts.TRIM, channel, spell(below))

    async def erase(self, channel: str, head: int | None = None) -> None:
        await self._run(scripts.ERASE, channel, "" if head is None else spell(head))

    async def scrub(self) -> None:
        erasures, scrubbed = await self._ask(self._redis.hmget(_META, "erasures", "scrubbed"))
        if erasures != scrubbed:
            await self._ask(rewrite_files(self._redis))
            await self._ask(self._redis.hset(_META, "scrubbed", erasures))

    async def trim_logs(self, below: int) -> None:
        for channel in await self._older_than(_UNTRIMMED, below):
            await self._run(scripts.TRIM, channel, spell(below))

    def watch(self, channel: str, listener: Listener) -> None:
        self._listeners[channel] = listener
        self._changed_watches.put_nowait(channel)

    def unwatch(self, channel: str) -> None:
        del self._listeners[channel]
        self._changed_watches.put_nowait(channel)

    async def ping(self) -> None:
        await self._ask(self._redis.ping())

    async def close(self) -> None:
        while not self._listening.done():  # The client library can swallow a cancellation.
            self._listening.cancel()
            await asyncio.wait([self._listening], timeout=_RECONNECT_S)
        await self._redis.aclose()

    async def _check_server(self, *, is_durable: bool) -> None:
        try:
            await require_persistence(self._redis, is_durable)
            await self._redis.hsetnx(_META, "format", FORMAT_VERSION)
            version = int(await self._redis.hget(_META, "format"))
        except (RedisError, OSError, TypeError) as error:  # the last, for an option in the URL
            raise ConfigurationError(f"Cannot use the Redis store: {error}") from error
        if version > FORMAT_VERSION:
            raise ConfigurationError(
                f"The Redis store has format version {version}, and this relay reads up to "
                f"{FORMAT_VERSION}. Upgrade stepwire."
            )

    async def _older_than(self, key: str, position: int) -> list[str]:
        names = await self._ask(self._redis.zrangebyscore(key, "-inf", f"({position}"))
        return [name.decode() for name in names]

    async def _run(self, script: str, channel: str, *arguments: Any) -> Any:
        return await self._ask(self._scripts[script](_keys(channel), [channel, *arguments]))

    async def _ask(self, command: Any) -> Any:
        task = asyncio.current_task()
        assert task is not None
        earlier_cancels = task.cancelling()
        try:
            return await command
        except (RedisError, OSError) as error:
            raise StoreUnavailable(str(error)) from error
        finally:
            if task.cancelling() > earlier_cancels:  # which the client library can swallow
                raise asyncio.CancelledError

    async def _listen(self) -> None:
        """Notices only wake a channel, which then reads the log: a lost one loses nothing."""
        while True:
            try:
                async with self._redis.pubsub() as topics, asyncio.TaskGroup() as tasks:
                    await topics.subscribe(_META, *(_TOPIC + name for name in self._listeners))
                    tasks.create_task(self._follow_watches(topics))
                    tasks.create_task(self._pass_on_notices(topics))
            except* (RedisError, OSError):
                await asyncio.sleep(_RECONNECT_S)

    async def _follow_watches(self, topics: Any) -> None:
        while True:
            channel = await self._changed_watches.get()
            change = topics.subscribe if channel in self._listeners else topics.unsubscribe
            await change(_TOPIC + channel)

    async def _pass_on_notices(self, topics: Any) -> None:
        while True:
            notice = await topics.get_message(timeout=_TIMEOUT_S)
            if notice is None:
                # A server that vanished without closing the socket looks just like a quiet one.
                await topics.ping()
                if (notice := await topics.get_message(timeout=_TIMEOUT_S)) is None:
                    raise TimeoutError
            topic = (notice["channel"] or b"").decode()
            if topic.startswith(_TOPIC) and (listener := self._listeners.get(topic[len(_TOPIC) :])):
                # A subscription that has just begun may have missed anything.
                listener(int(notice["data"]) or None if notice["type"] == "message" else None)
