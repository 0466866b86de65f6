from dataclasses import dataclass
from uuid import uuid4

import pytest
from temporalio.client import Client

from stepwire import ClientSession, Invocation
from stepwire_temporal.testing import Stack
from tests.apps.own import Scripted
from tests.support import publish_only


@dataclass
class Bench:
    """Starts workflows by hand, as an application with no gateway does."""

    stack: Stack
    temporal: Client
    client: ClientSession

    async def start(self, *moves, event_id=None, **options):
        self.event_id = event_id or await publish_only(self.client, "Go")
        return await self.temporal.start_workflow(
            Scripted.run,
            args=[Invocation(self.client.name, self.event_id), list(moves)],
            id=str(uuid4()),
            task_queue=self.stack.task_queue,
            **options,
        )


@pytest.fixture
async def bench(start_stack):
    stack = await start_stack("tests.apps.own:app")
    return Bench(stack, await stack.temporal_client(), await stack.client())
