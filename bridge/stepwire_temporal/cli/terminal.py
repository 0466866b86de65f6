"""Keeping other people's text from acting on the terminal."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_ESCAPES[ord("\r")] = ""
# Direction overrides could make an approval's arguments read as something else.
_ESCAPES |= {code: f"\\u{code:04x}" for code in [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]}


def inert(text: str) -> str:
    """`text`, with control characters spelt out."""
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    return " ".join(inert(text).split())


def clip(text: str, length: int = 100) -> str:
    """The start of `text`, on one line."""
    return one_line(text[:length]) + ("..." if len(text) > length else "")
