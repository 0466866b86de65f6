"""Loads litellm, which takes seconds, at a moment when nobody is waiting for a reply."""

import asyncio
import functools
import gc
import os
from types import ModuleType

_litellm: ModuleType | None = None


async def warm_up() -> None:
    """Load litellm and what its first call needs, without using the network or the event loop."""
    await load_litellm()


async def load_litellm() -> ModuleType:
    """The litellm module, set up for streaming."""
    global _litellm
    if _litellm is None:
        _litellm = await asyncio.to_thread(_load)
    return _litellm


@functools.cache
def _load() -> ModuleType:
    # Each of these is otherwise downloaded.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    collecting = gc.isenabled()
    gc.disable()
    try:
        import litellm

        litellm.suppress_debug_info = True
        gc.freeze()
    finally:
        if collecting:
            gc.enable()
    return litellm
