"""Integers that JavaScript would round, which travel as strings of digits.

A header has one mark for each such string in the JSON: `1` if it stands for an integer, and `0` if
it was a string all along. JavaScript keeps the strings, and Python gets its integers back.
"""

import re
from typing import Any

from stepwire.wire.message import Headers, json_text, parse_json

LONG_DIGITS = re.compile(r"[0-9]{16}")
"""JSON in which this is not found has no such integer."""

_HEADER = "quotedIntegers"
_MAX_SAFE = 2**53 - 1
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|-?[0-9][0-9.eE+-]*')
_INTEGER = re.compile(r"-?[0-9]{16,}")
_QUOTED = re.compile(r'"-?[0-9]{16,}"')


def quote_integers(json: str) -> tuple[str, Headers]:
    """Valid JSON with its unsafe integers in quotes, and the header that undoes that."""
    marks: list[str] = []

    def quote(match: re.Match[str]) -> str:
        token = match[0]
        if _QUOTED.fullmatch(token):
            marks.append("0")
        elif _INTEGER.fullmatch(token):
            number = parse_json(token)
            if isinstance(number, float):  # past 64 bits, where Python's reader rounds too
                return json_text(number)
            if abs(number) > _MAX_SAFE:
                marks.append("1")
                return f'"{token}"'
        return token

    quoted = _TOKEN.sub(quote, json) if LONG_DIGITS.search(json) else json
    return quoted, {_HEADER: "".join(marks)} if "1" in marks else {}


def restore_integers(json: str, codec: Headers) -> str:
    """The JSON that `quote_integers` was given."""
    if _HEADER not in codec:
        return json
    marks = iter(codec[_HEADER])

    def restore(match: re.Match[str]) -> str:
        token = match[0]
        return token[1:-1] if _QUOTED.fullmatch(token) and next(marks, "0") == "1" else token

    return _TOKEN.sub(restore, json)


def with_integers(value: Any, codec: Headers) -> Any:
    """`restore_integers`, for JSON that has been parsed."""
    return parse_json(restore_integers(json_text(value), codec)) if _HEADER in codec else value
