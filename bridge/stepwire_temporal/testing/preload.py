"""Imported once by the fork server, so that the processes forked from it start at once."""

import gc
import importlib
from contextlib import suppress

from stepwire.channel.tls import tls_context
from stepwire_temporal.models.loading import preload

preload()
tls_context()
for _module in [
    "alembic.command",
    "stepwire_temporal.cli.commands",
    "stepwire_temporal.cli.loading",
    "stepwire_temporal.cli.relaying",
    "stepwire_temporal.cli.services",
    "stepwire_temporal.gateway.app",
    "stepwire_temporal.testing.forking",
]:
    importlib.import_module(_module)
for _module in ["langgraph.graph", "langchain.agents", "langchain_openai"]:
    with suppress(ImportError):  # slow to import, for those who have them
        importlib.import_module(_module)
gc.freeze()  # or each child would copy these pages at its first collection
