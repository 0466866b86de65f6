"""Encryption at the store's seam: whole bodies, since headers hold text too."""

from dataclasses import replace
from typing import Any, cast

from stepwire.encryption import Keyring
from stepwire.errors import ConfigurationError
from stepwire.relay.stores.base import Commit, Store, StoreUnavailable

_ANY_POSITION = 2**62
_CHANNELS_TO_CHECK = 20


async def sealed(store: Store, keyring: Keyring) -> Store:
    """`store` behind `keyring`. Raises at once if a sample of what it holds cannot be read."""
    for channel in (await store.begun_before(_ANY_POSITION))[-_CHANNELS_TO_CHECK:]:
        newest = await store.records(channel, 0, _ANY_POSITION, 1, backwards=True)
        for body in newest or await store.messages(channel, "", "~", 1, backwards=True):
            keyring.unseal(body, channel)
    return cast(Store, _SealedStore(store, keyring))


class _SealedStore:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self._store = store
        self._keyring = keyring

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)  # the rest of a store carries no bodies

    async def commit(self, channel: str, commit: Commit) -> bool:
        if self._keyring:
            seal = self._keyring.seal
            records = [(position, seal(body, channel)) for position, body in commit.records]
            messages = {serial: seal(body, channel) for serial, body in commit.messages.items()}
            commit = replace(commit, records=records, messages=messages)
        return await self._store.commit(channel, commit)

    async def records(self, channel: str, *bounds: Any, backwards: bool = False) -> list[bytes]:
        bodies = await self._store.records(channel, *bounds, backwards=backwards)
        return [self._unseal(body, channel) for body in bodies]

    async def messages(self, channel: str, *bounds: Any, backwards: bool = False) -> list[bytes]:
        bodies = await self._store.messages(channel, *bounds, backwards=backwards)
        return [self._unseal(body, channel) for body in bodies]

    async def message(self, channel: str, serial: str) -> bytes | None:
        body = await self._store.message(channel, serial)
        return body and self._unseal(body, channel)

    def _unseal(self, body: bytes, channel: str) -> bytes:
        try:
            return self._keyring.unseal(body, channel)
        except ConfigurationError as error:
            raise StoreUnavailable(str(error)) from None
