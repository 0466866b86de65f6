"""From a compiled graph to an `App`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any

from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.options import Duration, Name, checked
from stepwire_temporal.access import Authorize
from stepwire_temporal.adapters.langgraph.attempt import GraphActivities
from stepwire_temporal.adapters.langgraph.driver.protocol import Driver
from stepwire_temporal.adapters.langgraph.workflow import GraphPolicy, GraphWorkflow
from stepwire_temporal.app import App
from stepwire_temporal.runs.naming import AppName, name_where_held
from stepwire_temporal.runs.payloads import (
    DEFAULT_TASK_QUEUE,
    ActivityPolicy,
    Overlap,
    check_retry,
)

_THREE_ATTEMPTS = RetryPolicy(initial_interval=timedelta(seconds=1), maximum_attempts=3)
_NODE_THREADS = 1000


def durable(graph: object, **options: Any) -> App:
    """A compiled graph, with settings other than the defaults: those of `graph_app`."""
    if find_spec("langgraph") is None:
        raise ConfigurationError("A graph needs the extra: pip install 'stepwire[langgraph]'")
    from langgraph.pregel import Pregel

    from stepwire_temporal.adapters.langgraph.driver.drive import drive

    if not isinstance(graph, Pregel):
        hint = " Call its compile()." if hasattr(graph, "compile") else ""
        raise ConfigurationError(f"A {type(graph).__name__} is not a compiled graph.{hint}")
    if options.get("name") is None:
        options["name"] = name_where_held(graph)  # as if it were served bare
    return graph_app(partial(drive, graph), False, **options)


@partial(checked, label="durable")
def graph_app(
    driver: Driver,
    is_guest: bool,
    /,
    *,
    name: AppName | None = None,
    keep_history: bool = False,
    retry: RetryPolicy = _THREE_ATTEMPTS,
    timeout: Duration = timedelta(hours=1),
    heartbeat_timeout: Duration = timedelta(seconds=10),
    overlap: Overlap = "queue",
    approval_expiry: Duration | None = None,
    task_queue: Name = DEFAULT_TASK_QUEUE,
    authorize: Authorize | None = None,
) -> App:
    """The app for a graph that `driver` runs, in this process or in a guest.

    Args:
        name: Tells its work from another app's. The default comes from where it is defined.
        keep_history: Keep the state after each run, so that any edit or regeneration can rewind.
        retry: For the graph as a whole. A retry carries on from the last finished task.
        timeout: For one attempt.
        heartbeat_timeout: How long a worker may be silent before another takes over.
        overlap: What a message does when it arrives during a run: `queue`, `interrupt`, `reject`.
        approval_expiry: How long an interrupt waits for its answer. By default, for ever.
    """
    check_retry("retry", retry)
    policy = GraphPolicy(
        ActivityPolicy.of(timeout, heartbeat_timeout, retry),
        overlap,
        approval_expiry.total_seconds() if approval_expiry else None,
    )
    activities = GraphActivities(driver, policy, keep_history, is_guest)
    return App(
        workflow=GraphWorkflow,
        name=name,
        activities=[activities.policy, activities.run],
        task_queue=task_queue,
        authorize=authorize,
        prepare=_make_room_for_sync_nodes,
    )


async def _make_room_for_sync_nodes() -> None:
    # They run in the loop's own pool, whose few threads would make runs wait for one another.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_NODE_THREADS))
