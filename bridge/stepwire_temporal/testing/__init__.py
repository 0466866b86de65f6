"""A test kit: real processes that can be broken on purpose, and a scripted model.

Add `pytest_plugins = ["stepwire_temporal.testing"]` to your `conftest.py`.
"""

from stepwire_temporal.devtools.processes import Process
from stepwire_temporal.testing.model import ScriptedModel
from stepwire_temporal.testing.proxy import Proxy
from stepwire_temporal.testing.stack import Stack

__all__ = ["Process", "Proxy", "ScriptedModel", "Stack"]

pytest_plugins = ["stepwire_temporal.testing.fixtures"]
