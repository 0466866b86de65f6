"""Encryption for all that Temporal stores of us: payloads, and failures' messages."""

from collections.abc import Sequence
from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from stepwire.encryption import Keyring

# A process with no keys has no codec, and Temporal's error then quotes this name.
_ENCODING = b"binary/encrypted-with-STEPWIRE_ENCRYPTION_KEYS"


def encrypting(converter: DataConverter | None, keyring: Keyring) -> DataConverter:
    """The user's converter with encryption last. A failure converter of their own is kept."""
    converter = converter or DataConverter.default
    if not keyring or isinstance(converter.payload_codec, _Codec):
        return converter
    failures = converter.failure_converter_class
    if failures is DefaultFailureConverter:
        failures = DefaultFailureConverterWithEncodedAttributes
    codec = _Codec(keyring, converter.payload_codec)
    return replace(converter, payload_codec=codec, failure_converter_class=failures)


class _Codec(PayloadCodec):
    def __init__(self, keyring: Keyring, inner: PayloadCodec | None) -> None:
        self._keyring = keyring
        self._inner = inner

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self._inner:
            payloads = await self._inner.encode(payloads)
        return [
            Payload(metadata={"encoding": _ENCODING}, data=self._keyring.seal(plain))
            for plain in map(Payload.SerializeToString, payloads)
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = [
            Payload.FromString(self._keyring.unseal(payload.data))
            if payload.metadata.get("encoding") == _ENCODING
            else payload
            for payload in payloads
        ]
        return await self._inner.decode(plain) if self._inner else plain
