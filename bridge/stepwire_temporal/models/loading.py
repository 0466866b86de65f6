"""Loads litellm, which takes seconds, at a moment when nobody is waiting for a reply."""

import asyncio
import functools
import gc
import logging
import os
import warnings
from types import ModuleType
from typing import Any

import httpx

logger = logging.getLogger(__name__)
_litellm: ModuleType | None = None


async def warm_up() -> None:
    """Load litellm and what its first call needs, off the event loop and with no network use."""
    await load_litellm()


async def load_litellm() -> ModuleType:
    """The litellm module, ready to stream."""
    return _litellm or await asyncio.to_thread(preload)


@functools.cache
def preload() -> ModuleType:
    """The blocking form of `warm_up`, for a process that has no event loop yet."""
    global _litellm
    # Each of these is otherwise downloaded.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")  # or it would load a .env file
    # litellm's own types set this off, many times, as each provider's adapter loads.
    warnings.filterwarnings("ignore", "Items? .* using the `ReadOnly` qualifier", UserWarning)
    collecting = gc.isenabled()
    gc.disable()
    try:
        import litellm

        litellm.suppress_debug_info = True
        try:
            asyncio.run(_rehearse(litellm))
        except Exception:
            logger.warning("Could not warm litellm up, so its first call is slow", exc_info=True)
        # What was loaded stays for good. Scanning it in each full collection would stall streams.
        gc.freeze()
    finally:
        if collecting:
            gc.enable()
    _litellm = litellm
    return _litellm


async def _rehearse(litellm: ModuleType) -> None:
    """Make one call that is answered in memory, since litellm loads much of itself on first use."""
    from litellm.llms.custom_httpx.http_handler import get_ssl_configuration
    from openai import AsyncOpenAI

    get_ssl_configuration()  # reads the certificate store, once
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text="data: [DONE]\n\n"))
    http: Any  # the SDK takes an httpx client, though its hints name another library
    async with httpx.AsyncClient(transport=transport) as http:
        stream = await litellm.acompletion(
            model="openai/warm-up",
            messages=[{"role": "user", "content": "Hello"}],
            stream=True,
            api_key="unused",
            client=AsyncOpenAI(api_key="unused", http_client=http),
            **{"no-log": True},
        )
        await stream.aclose()
