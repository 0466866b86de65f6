"""A graph's values as JSON, for those who only look at them."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

_LARGEST_INTEGER = 2**63


def plain(value: Any) -> Any:
    """Models and dataclasses become objects. Whatever JSON has no form for becomes text."""
    match value:
        case Enum():
            return plain(value.value)
        case str():
            return value if value.isascii() else value.encode(errors="replace").decode()
        case None | bool():
            return value
        case int() | float():
            return value if abs(value) < _LARGEST_INTEGER or _is_real(value) else str(value)
        case Mapping():
            return {plain(str(key)): plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [plain(item) for item in value]
        case type():
            return str(value)
    if hasattr(value, "model_dump"):
        return plain(value.model_dump())
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return value.isoformat() if hasattr(value, "isoformat") else plain(str(value))


def _is_real(number: float) -> bool:
    return isinstance(number, float) and math.isfinite(number)
