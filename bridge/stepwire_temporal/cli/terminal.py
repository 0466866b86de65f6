"""Keeping other people's text from acting on the terminal."""

import json
import re
from typing import Any

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_ESCAPES[ord("\r")] = ""
# Direction overrides could make an approval's arguments read as something else.
_ESCAPES |= {code: f"\\u{code:04x}" for code in [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]}
# Unicode counts these as printable, but they draw nothing: fillers, joiners and selectors.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)


def inert(text: str) -> str:
    """`text`, with control characters spelt out."""
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


def exact_json(value: Any) -> str:
    """`value` as one line of JSON, with every character that could go unseen escaped."""
    return "".join(
        char if char.isprintable() and not _BLANK.match(char) else json.dumps(char)[1:-1]
        for char in json.dumps(value, ensure_ascii=False)
    )


def one_line(text: str) -> str:
    return " ".join(inert(text).split())


def clip(text: str, length: int = 100) -> str:
    """The start of `text`, on one line."""
    return one_line(text[:length]) + ("..." if len(text) > length else "")
