"""What `stepwire worker` runs for an `Agent`, and a way to empty its activities."""

import json
from collections import defaultdict
from typing import Any

from temporalio import activity, worker
from temporalio.common import RetryPolicy

from benchmarks.tokens import now
from stepwire.sessions.agent.step import Outcome, ToolCall
from stepwire_temporal import Agent, tool
from stepwire_temporal.app import as_app
from stepwire_temporal.cli.running import announce, run_until_stopped
from stepwire_temporal.loop import payloads as agent_contracts
from stepwire_temporal.runs import payloads as run_contracts
from stepwire_temporal.runs.client import connect

EMPTY = "empty-"
"""A workflow with this prefix on its id skips the body of each activity."""
EMPTY_WITH_TOOL = f"{EMPTY}tool-"


@tool
async def clock() -> str:
    """Read the clock."""
    return str(now())


agent = Agent(model="openai/gpt-6-luna", instructions="You are a test assistant.", tools=[clock])


class _Emptying(worker.Interceptor):
    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _EmptyActivity(next)


_POLICY = run_contracts.ActivityPolicy.of(agent.timeout, agent.heartbeat_timeout, RetryPolicy())
_began: defaultdict[str, list[int]] = defaultdict(list)


class _EmptyActivity(worker.ActivityInboundInterceptor):
    """At the close, it prints when each inference and tool activity began."""

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        info = activity.info()
        workflow_id = info.workflow_id or ""
        if not workflow_id.startswith(EMPTY):
            return await super().execute_activity(input)
        match info.activity_type:
            case agent_contracts.BEGIN:
                ref = run_contracts.RunRef("none", workflow_id, workflow_id)
                opened = run_contracts.OpenRunResult(ref)
                return agent_contracts.Beginning(_POLICY, _POLICY, opened=opened)
            case agent_contracts.INFER:
                _began[workflow_id].append(now())
                if workflow_id.startswith(EMPTY_WITH_TOOL) and len(_began[workflow_id]) == 1:
                    calls = Outcome("tool_calls", [ToolCall("call", "clock")])
                    return agent_contracts.Inference(calls, go_on=True)
                return agent_contracts.Inference(Outcome("complete"), go_on=False)
            case agent_contracts.TOOL:
                _began[workflow_id].append(now())
            case run_contracts.CLOSE:
                print(workflow_id, json.dumps(_began.pop(workflow_id)), flush=True)
                return True
            case run_contracts.RECOVER:
                return 0
        return None


async def main() -> None:
    ready = await as_app(agent).worker(await connect())
    activities = ready._activity_worker
    activities._interceptors = [_Emptying(), *activities._interceptors]
    await announce(ready, "ready")


if __name__ == "__main__":
    run_until_stopped(main())
