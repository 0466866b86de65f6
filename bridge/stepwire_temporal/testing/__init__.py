"""A test kit: a whole deployment, in the test's process or in its own, and a scripted model.

Add `pytest_plugins = ["stepwire_temporal.testing"]` to your `conftest.py`.
"""

from typing import TYPE_CHECKING

from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire_temporal.devtools.servers import Process
    from stepwire_temporal.testing.model import ScriptedModel
    from stepwire_temporal.testing.proxy import Proxy
    from stepwire_temporal.testing.stack import Stack
else:
    __getattr__ = lazy_names(
        __name__, {"model": ["ScriptedModel"], "proxy": ["Proxy"], "stack": ["Process", "Stack"]}
    )

__all__ = ["Process", "Proxy", "ScriptedModel", "Stack"]

pytest_plugins = ["stepwire_temporal.testing.fixtures"]
