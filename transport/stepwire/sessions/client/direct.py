"""A subscriber's way to the ledger, when it has no gateway."""

from stepwire import ledger
from stepwire.encryption import Keyring
from stepwire.errors import InvalidInput
from stepwire.settings import Settings
from stepwire.wire.history import Page


class DirectLedger:
    """With no ledger set it holds nothing, and no database library is imported."""

    def __init__(self, settings: Settings | None, session_name: str) -> None:
        self._settings = settings
        self._ledger: ledger.Ledger | None = None
        self._session_name = session_name

    async def history(self) -> Page:
        opened = self._open()
        return await opened.turns.page(self._session_name) if opened else Page()

    async def download(self, file_id: str) -> bytes:
        if (opened := self._open()) is None:
            raise InvalidInput("Reading a file needs a gateway, or STEPWIRE_LEDGER.")
        if (file := await opened.files.get(self._session_name, file_id)) is None:
            raise InvalidInput("This session has no such file.")
        return file.content

    async def close(self) -> None:
        """A later read opens the ledger again."""
        opened, self._ledger = self._ledger, None
        if opened:
            await opened.close()

    def _open(self) -> "ledger.Ledger | None":
        if self._ledger is None and (settings := self._settings) and settings.ledger:
            self._ledger = ledger.Ledger(settings.ledger, Keyring.from_settings(settings))
        return self._ledger
