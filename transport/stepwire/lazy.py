"""Public names that load on first use, so that a command pays only for what it runs."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, names_by_module: dict[str, list[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__` for `package`."""
    homes = {name: module for module, names in names_by_module.items() for name in names}
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(f"{package}.{homes[name]}"), name)
        return namespace[name]

    return load
