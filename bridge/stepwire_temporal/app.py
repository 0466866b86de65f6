"""What the commands and the gateway run: a workflow that takes an `Invocation`, and its parts."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig

from stepwire.errors import ConfigurationError
from stepwire.options import Name, checked
from stepwire_temporal.access import Authorize
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.assembly import WORKFLOWS, activities_of
from stepwire_temporal.loop.workflow import AgentWorkflow
from stepwire_temporal.models import warm_up
from stepwire_temporal.runs.apps import AppInterceptor, name_of_workflow, names_of_workflows
from stepwire_temporal.runs.apps import workflow_name as workflow_name
from stepwire_temporal.runs.builds import default_build_id, deployment
from stepwire_temporal.runs.client import with_plugin
from stepwire_temporal.runs.naming import AppName, name_where_made
from stepwire_temporal.runs.payloads import DEFAULT_TASK_QUEUE
from stepwire_temporal.runs.plugin import StepwirePlugin

_CONCURRENT_ACTIVITIES = 1000  # they mostly wait on a model


@checked
@dataclass(frozen=True, kw_only=True)
class App:
    """Your own workflow. Its run method takes one `Invocation`.

    Args:
        name: Tells its work from another app's. The default comes from where `workflow` is defined.
        activities: The activities that it calls.
        workflows: Any other workflows for the worker, such as its children.
        authorize: Decides who may do what, at the gateway.
        prepare: Awaited before a worker takes its first task, to load what is slow.
    """

    workflow: type
    name: AppName | None = None
    activities: Sequence[Callable[..., Any]] = ()
    workflows: Sequence[type] = ()
    task_queue: Name = DEFAULT_TASK_QUEUE
    authorize: Authorize | None = None
    prepare: Callable[[], Awaitable[None]] | None = None
    _default_name: Callable[[], str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not workflow_name(self.workflow):
            raise ConfigurationError(f"{self.workflow!r} is not a class with @workflow.defn.")
        object.__setattr__(self, "_default_name", name_where_made(self))

    async def worker(self, client: Client, **options: Any) -> Worker:
        """A worker that is ready to run. It gets `StepwirePlugin` if `client` lacks that.

        `options` are those of Temporal's `Worker`, and override ours.
        """
        if self.prepare:
            await self.prepare()
        ours = WorkerConfig(
            task_queue=self.task_queue,
            workflows=[self.workflow, *self.workflows],
            activities=self.activities,
            activity_executor=ThreadPoolExecutor(_CONCURRENT_ACTIVITIES),
            max_concurrent_activities=_CONCURRENT_ACTIVITIES,
            # A frozen worker's open polls still take tasks, and each one uses up an attempt.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # Both bound how long it takes to notice that a worker is gone.
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            graceful_shutdown_timeout=timedelta(seconds=5),
        )
        if options.keys().isdisjoint(("build_id", "deployment_config")):
            build_id = default_build_id(self.workflow.__module__)
            ours["deployment_config"] = deployment(self.task_queue, build_id)
        if not any(isinstance(plugin, StepwirePlugin) for plugin in options.get("plugins", ())):
            client = with_plugin(client)
        options["interceptors"] = [AppInterceptor(names_of(self)), *options.get("interceptors", ())]
        return Worker(client, **{**ours, **options})


def names_of(app: Agent | App) -> list[str]:
    """The app's name, and then those of any other apps whose workflows its worker runs too."""
    if app.name or isinstance(app, Agent):
        return [app.name or app._default_name()]
    own = name_of_workflow(app.workflow) or app._default_name()
    return [own, *names_of_workflows(app.workflows)]


def is_graph(app: object) -> bool:
    """Whether `app` is one of LangGraph's, told without importing it."""
    return any(kind.__module__.startswith("langgraph.") for kind in type(app).__mro__)


def as_app(app: object) -> App:
    """An `Agent`, or a compiled graph, is an `App` whose workflow is ours."""
    if isinstance(app, App):
        return app
    if is_graph(app):
        from stepwire_temporal.langgraph import durable

        return durable(app)
    if not isinstance(app, Agent):
        raise ConfigurationError(f"Expected an Agent, an App or a graph, not {type(app).__name__}.")
    return App(
        workflow=AgentWorkflow,
        name=names_of(app)[0],
        activities=activities_of(app),
        workflows=WORKFLOWS,
        task_queue=app.task_queue,
        authorize=app.authorize,
        prepare=warm_up,
    )
