"""Runs an agent's code in a guest process that has no network and holds no real credential."""

from typing import TYPE_CHECKING

from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire_temporal.sandbox.graph import sandboxed_graph
    from stepwire_temporal.sandbox.shell import shell_tool
else:
    __getattr__ = lazy_names(__name__, {"graph": ["sandboxed_graph"], "shell": ["shell_tool"]})

__all__ = ["sandboxed_graph", "shell_tool"]
