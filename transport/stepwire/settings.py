"""Settings, from the environment."""

import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from stepwire.errors import ConfigurationError
from stepwire.local_relays import OWN_RELAY, local_relay

KEY_FORM = re.compile(r"[^\s.:]+\.[^\s:]+:\S+")
_PAGE = re.compile(r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?#].*)?")
_PATH_MARKS = "/%:@!$&'()*+,;="
_LEDGER_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class ChannelAccess(NamedTuple):
    """A key, and the relay that it opens (None for hosted Ably)."""

    key: SecretStr
    relay_url: str | None


class Settings(BaseSettings):
    """Where the channel and the ledger are. Each field reads `STEPWIRE_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix="STEPWIRE_",
        env_ignore_empty=True,
        str_strip_whitespace=True,
        validate_by_name=True,
    )

    relay_url: str | None = None
    """The address of `stepwire relay` or `stepwire start`."""
    public_relay_url: str | None = None
    """The relay's address for clients, if it differs from the one for workers."""
    key: SecretStr | None = None
    """The relay's key, as `app.key:secret`."""
    ably_api_key: SecretStr | None = Field(default=None, validation_alias="ABLY_API_KEY")
    """A key for hosted Ably, used when no relay is set. It reads `ABLY_API_KEY`."""
    ledger: str | None = Field(default=None, repr=False)
    """An `sqlite:///` or `postgresql://` URL. The default is the file `stepwire-ledger.db`."""
    ledger_name: str = "default"
    """Sets apart apps that share a channel service and have a ledger each."""
    encryption_keys: SecretStr | None = None
    """Keys in base64, separated by commas. The first encrypts, and all of them decrypt."""
    allowed_origins: str = ""
    """The origins of other pages that may use the gateway, separated by commas."""

    @property
    def origins(self) -> list[str]:
        """`allowed_origins`, as browsers spell them."""
        try:
            return [*map(page_origin, self.allowed_origins.replace(",", " ").split())]
        except ConfigurationError as error:
            raise ConfigurationError(f"STEPWIRE_ALLOWED_ORIGINS: {error}") from None

    def require_channel(self) -> ChannelAccess:
        """The channel to use. Half a relay setting is an error, never a reason to call Ably."""
        if not _LEDGER_NAME.fullmatch(self.ledger_name):
            raise ConfigurationError(
                "STEPWIRE_LEDGER_NAME is 1 to 64 letters, digits, dots, dashes and underscores."
            )
        url = self.relay_url or (OWN_RELAY if self.key and local_relay(OWN_RELAY) else None)
        if url and self.key:
            return ChannelAccess(_checked("STEPWIRE_KEY", self.key), relay_address(url))
        if url:
            raise ConfigurationError("A relay needs STEPWIRE_KEY to be set as well.")
        if self.key:
            raise ConfigurationError(
                "A relay needs STEPWIRE_RELAY_URL to be set as well: the address of "
                "`stepwire start`, or of `stepwire relay`."
            )
        if self.ably_api_key:
            return ChannelAccess(_checked("ABLY_API_KEY", self.ably_api_key), None)
        raise ConfigurationError(
            "No channel is set. Set STEPWIRE_RELAY_URL and STEPWIRE_KEY for a relay, "
            "or ABLY_API_KEY for hosted Ably."
        )


def _checked(variable: str, key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not KEY_FORM.fullmatch(text):
        raise ConfigurationError(f"{variable} must have the form app.key:secret.")
    return SecretStr(text)


def page_origin(url: str) -> str:
    """The origin of the page at `url`, as a browser would spell it."""
    if not (match := _PAGE.fullmatch(url.strip().lower())):
        raise ConfigurationError(f"{url!r} is not a page's address, like http://localhost:5173.")
    scheme, host, port = match[1], match[2], match[3] or ""
    return f"{scheme}://{host}{port}".removesuffix(":443" if scheme == "https" else ":80")


def relay_address(url: str) -> str:
    """A relay's address as `http(s)://host:port`, and then its path if it has one."""
    if url == OWN_RELAY:
        return url
    try:
        parts = urlsplit(url.strip())
        scheme = {"http": "http", "ws": "http", "https": "https", "wss": "https"}[parts.scheme]
        port = parts.port or (443 if scheme == "https" else 80)
        host = parts.hostname or ""
    except (KeyError, ValueError):
        host = ""
    if not host or parts.username or parts.query or parts.fragment:
        raise ConfigurationError(
            "A relay's URL is a scheme, a host, and perhaps a port and a path, "
            "such as http://127.0.0.1:8001."
        )
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}:{port}{quote(parts.path.rstrip('/'), safe=_PATH_MARKS)}"
