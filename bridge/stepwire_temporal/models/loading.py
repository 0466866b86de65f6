"""Loads litellm, which takes seconds, at a moment when nobody is waiting for a reply."""

import asyncio
import functools
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import httpx

_IMPORT_SETTINGS = {
    "LITELLM_MODE": "PRODUCTION",  # or it would load a .env file into the process's environment
    # Each of these is otherwise downloaded.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}

logger = logging.getLogger(__name__)
_loading = threading.Lock()
_litellm: ModuleType | None = None


async def load_litellm() -> ModuleType:
    """The litellm module, ready to stream. It is loaded off the event loop."""
    return _litellm or await asyncio.to_thread(preload)


@functools.cache
def preload() -> ModuleType:
    """Import litellm and load what its first call needs, with no network use. It blocks."""
    global _litellm
    with _loading, _import_settings():
        import litellm
        from litellm.anthropic_beta_headers_manager import reload_beta_headers_config

        reload_beta_headers_config()
    litellm.suppress_debug_info = True
    try:
        asyncio.run(_rehearse(litellm))
    except Exception:
        logger.warning("Could not warm litellm up, so its first call is slow", exc_info=True)
    _litellm = litellm
    return _litellm


@contextmanager
def _import_settings() -> Iterator[None]:
    """litellm takes these from the environment alone, so they are there only while it loads."""
    missing = {name: value for name, value in _IMPORT_SETTINGS.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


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
