"""Takes secrets out of text that is about to be logged or published."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_MASK = "[redacted]"
# A shorter value is a flag or a placeholder, and masking it would garble ordinary words.
_SHORTEST_SECRET = 8
_LISTED_KEY = re.compile(r"[^,\s]{20,}")  # longer than a word of a passphrase
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|credential|authorization|otlp\w*_header)s?($|[_-])",
    re.IGNORECASE,
)
_SECRET_SHAPE = re.compile(
    r"""
      \b(?:sk|gsk|xai|pplx|hf|r8)[-_](?=[\w*-]*[\d*])[\w*-]{8,}  # provider keys, also half masked
    | \bAIza[\w-]{20,}                                           # Google
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b                              # AWS
    | \beyJ[\w-]{8,}\.[\w-]+\.[\w-]+                             # JSON web tokens
    | (?P<label>
          \bBearer[ ](?=[\w.~+/=-]{12})
        | [?&](?i:(?:api[-_]?)?key|(?:access_)?token)=
        | (?i:api[ ]key[ ]provided):[ ]
      )[\w.~+/=%*-]*[\w~+/=*-]
    | (?P<user>://[^\s:/@]*:)[^\s/@]+(?=@)                       # a password in a URL
    """,
    re.VERBOSE,
)


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Mask what looks like a key, and the values of key-like environment variables and options."""
    secrets = {*secrets_in(os.environ), *secrets_in(options or {})}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return _SECRET_SHAPE.sub(rf"\g<label>\g<user>{_MASK}", text)


def secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            # The last piece of "Bearer abc" or "app.key:abc" is a secret by itself.
            forms = (value.strip(), re.split(r"[ :]", value.strip())[-1])
            yield from (form for form in forms if len(form) >= _SHORTEST_SECRET)
            yield from _LISTED_KEY.findall(value)  # each of "NEW,OLD", during a rotation
