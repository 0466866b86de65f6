"""A subscriber's way to the ledger, when it has no gateway."""

from stepwire import ledger
from stepwire.channel.connection import Connection
from stepwire.channel.tokens import Token, agent_token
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
        self._is_verified = False

    async def history(self) -> Page:
        opened = await self._open()
        return await opened.turns.page(self._session_name) if opened else Page()

    async def download(self, file_id: str) -> bytes:
        if (opened := await self._open()) is None:
            raise InvalidInput("Reading a file needs a gateway, or STEPWIRE_LEDGER.")
        if (file := await opened.files.get(self._session_name, file_id)) is None:
            raise InvalidInput("This session has no such file.")
        return file.content

    async def close(self) -> None:
        """A later read opens the ledger again."""
        opened, self._ledger, self._is_verified = self._ledger, None, False
        if opened:
            await opened.close()

    async def _open(self) -> "ledger.Ledger | None":
        if not ((settings := self._settings) and settings.ledger):
            return None
        if (opened := self._ledger) is None:
            opened = self._ledger = ledger.Ledger(settings.ledger, Keyring.from_settings(settings))
        if not self._is_verified:
            await _verify(opened, settings)
            self._is_verified = True
        return opened


async def _verify(opened: "ledger.Ledger", settings: Settings) -> None:
    """On a connection of its own, since a subscriber's token opens only its session."""
    from stepwire.sessions.feeds.ownership import Ownership  # imports the database library

    async def token() -> Token:
        return agent_token(settings.require_channel())

    connection = Connection(token)
    try:
        await Ownership(opened, settings.ledger_name, connection.link).verify()
    finally:
        await connection.close()
