from contextlib import AsyncExitStack

import pytest
from langgraph_sdk import get_client

from tests.integration.langgraph.conftest import no_tracing

__all__ = ["no_tracing"]


@pytest.fixture
async def connect():
    """`await connect(stack, **headers)` gives the stock SDK's client."""
    async with AsyncExitStack() as cleanup:

        async def connect(stack, **headers):
            headers = {f"x-{name}": value for name, value in headers.items()}
            client = get_client(url=stack.gateway.url, api_key=None, headers=headers)
            return await cleanup.enter_async_context(client)

        yield connect
