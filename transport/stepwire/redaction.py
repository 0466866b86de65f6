"""Takes secrets out of text that is about to be logged or published."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_MASK = "[redacted]"
# A shorter value is a flag or a placeholder, and masking it would garble ordinary words.
_SHORTEST_SECRET = 8
_LISTED_KEY = re.compile(r"[^,\s]{20,}")  # longer than a word of a passphrase
# These three match a name in the form SNAKE_CASE.
_SECRET_NAME = re.compile(
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|AUTHORIZATION|OTLP\w*_HEADER"
    r"|(API|ACCESS|AUTH|BEARER|ENCRYPTION|MASTER|PRIVATE|SIGNING|STEPWIRE)_?(KEY|TOKEN))S?($|_)"
)
_AMBIGUOUS_NAME = re.compile(r"(KEY|TOKEN)S?($|_)")  # SORT_KEY as well as STRIPE_KEY
_NAME_OF_A_PROPERTY = re.compile(
    r"_(PREFIX|SUFFIX|NAME|FILE|PATH|DIR|TYPE|ALGORITHM|LENGTH|TTL|LIMIT|FIELD|PROVIDER|ENDPOINT)$"
)
_PLAIN_VALUE = re.compile(r"(?=.{,19}$)[a-zA-Z_.:-]+|\d{,10}")  # a few words, or a count
_SECRET_SHAPE = re.compile(
    r"""
      \b(?:sk|gsk|xai|pplx|hf|r8)[-_](?=[\w*-]*[\d*])[\w*-]{8,}  # provider keys, also half masked
    | \bAIza[\w-]{20,}                                           # Google
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b                              # AWS
    | \beyJ[\w-]{8,}\.[\w-]+\.[\w-]+                             # JSON web tokens
    | (?P<label>
          \bBearer[ ](?=[\w.~+/=-]{12})
        | [?&](?i:(?:api[-_]?)?key|(?:access_)?token)=
        | (?i:authorization)['"]?[:,=][ ]?b?['"]?Basic[ ]
        | (?i:api[ ]key[ ]provided):[ ]
      )[\w.~+/=%*-]*[\w~+/=*-]
    | (?P<user>://[^\s:/@]*:)[^\s/@]+(?=@)                       # a password in a URL
    | (?P<field>(?i:password|passwd|pwd)=)(?:'[^'\n]*'|"[^"\n]*"|[^\s;&'"]+)  # or in a DSN
    """,
    re.VERBOSE,
)


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Mask what looks like a key, and the values of key-like environment variables and options."""
    secrets = {*secrets_in(os.environ), *secrets_in(options or {})}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return _SECRET_SHAPE.sub(rf"\g<label>\g<user>\g<field>{_MASK}", text)


def secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and _is_secret(str(name), value):
            # The last piece of "Bearer abc" or "app.key:abc" is a secret by itself.
            forms = (value.strip(), re.split(r"[ :]", value.strip())[-1])
            yield from (form for form in forms if len(form) >= _SHORTEST_SECRET)
            yield from _LISTED_KEY.findall(value)  # each of "NEW,OLD", during a rotation


def _is_secret(name: str, value: str) -> bool:
    name = name.upper().replace("-", "_")
    if _NAME_OF_A_PROPERTY.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    return bool(_AMBIGUOUS_NAME.search(name)) and not _PLAIN_VALUE.fullmatch(value)
