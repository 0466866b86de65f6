"""A subscriber's way to the ledger, when it has no gateway."""

from stepwire import ledger
from stepwire.encryption import Keyring
from stepwire.errors import InvalidInput
from stepwire.settings import Settings
from stepwire.wire.history import Page


class DirectLedger:
    """With no ledger set it holds nothing, and no database library is imported."""

    def __init__(self, settings: Settings | None, session_name: str) -> None:
        self._ledger = None
        if settings and settings.ledger:
            self._ledger = ledger.Ledger(settings.ledger, Keyring.from_settings(settings))
        self._session_name = session_name

    async def history(self) -> Page:
        return await self._ledger.turns.page(self._session_name) if self._ledger else Page()

    async def download(self, file_id: str) -> bytes:
        if self._ledger is None:
            raise InvalidInput("Reading a file needs a gateway, or STEPWIRE_LEDGER.")
        if (file := await self._ledger.files.get(self._session_name, file_id)) is None:
            raise InvalidInput("This session has no such file.")
        return file.content

    async def close(self) -> None:
        if self._ledger:
            await self._ledger.close()
