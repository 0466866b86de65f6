"""A model step: one turn of the SDK's runner, which stops short of running any function tool.

If the last reply's results lead to a handoff, an output or an inner agent's approval, the step
sees to that instead, and calls no model.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, get_type_hints

from agents import (
    Agent,
    AgentsException,
    FunctionTool,
    Handoff,
    HandoffCallItem,
    InputGuardrail,
    InputGuardrailResult,
    InputGuardrailTripwireTriggered,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelRefusalError,
    ModelRetrySettings,
    ModelSettings,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
    RunResultStreaming,
)
from pydantic import TypeAdapter

from stepwire import ConfigurationError, Step, Usage, report_failure
from stepwire_temporal import (
    ActivityRun,
    ClientTool,
    History,
    ModelError,
    PastCall,
    Reject,
    ToolError,
    ToolPolicy,
    metered,
    model_error,
)
from stepwire_temporal.adapters.mcp_checks import connection_lost
from stepwire_temporal.adapters.openai_agents import approvals
from stepwire_temporal.adapters.openai_agents.display import (
    Chunk,
    Display,
    call_chunk,
    output_chunk,
    parsed,
)
from stepwire_temporal.adapters.openai_agents.graph import servers_of
from stepwire_temporal.adapters.openai_agents.runner import (
    Setup,
    Spending,
    StepHooks,
    copy_of,
    guarding,
    replaying,
    still_offering,
)
from stepwire_temporal.adapters.openai_agents.transcript import (
    FORMAT,
    Item,
    ModelRecord,
    Reply,
    Transcript,
)

_GO_ON: Chunk = {"type": "finish", "finishReason": "tool-calls"}
_DONE: Chunk = {"type": "finish", "finishReason": "stop"}
_NO_CALL = Usage("", cost=0)


class ModelStep:
    """One attempt at a model step."""

    def __init__(
        self, setup: Setup, run: ActivityRun, step: Step, history: History, context: Any
    ) -> None:
        self._setup, self._run, self._step, self._history = setup, run, step, history
        self._transcript = Transcript(history, setup.graph, setup.config)
        self._agent = self._transcript.agent
        self._context = self._transcript.context(context)
        self._last = self._transcript.turns[-1] if self._transcript.turns else None
        self._record: ModelRecord = {"format": FORMAT, "speaker": self._agent.name}
        self._record["agent"] = self._agent.name
        self._handoffs = {_handoff_name(handoff) for handoff in self._agent.handoffs}
        self._display = Display(history.unique_id, self._marks, self._handoffs)
        self._client_tools: list[FunctionTool] = []
        self._offered_by_client: set[str] = set()

    async def take(self, final_request: str | None) -> None:
        taken = {*self._handoffs, *self._setup.policies, *(tool.name for tool in self._agent.tools)}
        self._client_tools = [*map(_client_tool, await self._run.client_tools(taken=taken))]
        try:
            if final_request or not (self._last and await self._carry_on(self._last)):
                await self._ask(final_request)
        except InputGuardrailTripwireTriggered as tripped:
            name = tripped.guardrail_result.guardrail.get_name()
            reason = f"The guardrail {name} refused the message."
            await self._step.withdraw(reason)  # the model has been running beside the guardrail
            await self._run.refuse_inputs(self._transcript.unchecked, reason)
            raise Reject(reason) from None
        except OutputGuardrailTripwireTriggered as tripped:
            name = tripped.guardrail_result.guardrail.get_name()
            reason = f"The guardrail {name} withheld the reply."
            await self._step.withdraw(reason)
            raise Reject(reason) from None
        except Exception as error:
            is_guarded = self._agent.output_guardrails or self._setup.config.output_guardrails
            if is_guarded and self._display.has_begun and not self._step.abort_signal.aborted:
                await self._step.withdraw()  # no guardrail has passed what was shown
            if isinstance(error, AgentsException):
                raise self._final_error(error) from None
            raise
        if not self._step.abort_signal.aborted:
            await self._history.save(self._record)

    async def _carry_on(self, reply: Reply) -> bool:
        """Do what a reply's results call for, if that is anything but another model call."""
        for call in reply.outcomes.values():
            if fatal := (call.saved or {}).get("fatal"):
                raise ToolError(fatal)
        if any(record.get("is_settled") for record in reply.records):
            return False
        chunks = [*approvals.next_calls(reply, self._record, self._history.unique_id)]
        if chunks := [*chunks, _GO_ON] if chunks else await self._settle(reply):
            self._record["follows"] = reply.exchange.key
            self._step.add_usage(_NO_CALL)
            await self._step.pipe([{"type": "start-step"}, *chunks])
        return bool(chunks)

    async def _settle(self, reply: Reply) -> list[Chunk]:
        """The SDK's end of a turn that had tools: its handoff, or else `tool_use_behavior`."""
        calls, results = reply.calls, _results(reply)
        handoffs = [calls[key] for key in reply.record.get("handoffs", ())]
        if not (handoffs or (results and self._agent.tool_use_behavior != "run_llm_again")):
            return []

        def give_saved_result(tool: FunctionTool) -> None:
            kind = _return_type(tool)

            async def invoke(context: Any, arguments: str) -> Any:
                return _typed(results[context.tool_call_id], kind)

            tool.on_invoke_tool, tool.needs_approval = invoke, False
            tool.tool_input_guardrails = tool.tool_output_guardrails = None
            tool.custom_data_extractor = tool.output_json_schema = None

        replayed = handoffs or [calls[key] for key in results]
        offering = still_offering(self._agent, replayed)
        agent, config = replaying(
            offering, self._config(), replayed, give_saved_result, self._client_tools
        )
        await self._setup.servers.connect(servers_of(self._agent))
        run_input, _ = await self._transcript.prompt(self._context, self._setup.filter_for)
        hooks = self._hooks({"agent_end"}, run_input)
        result = self._start(agent, [], config, hooks)
        async with aclosing(_raw_events(result)) as events:
            async for _ in events:
                pass
        self._record["cleared"] = reply.exchange.key
        if handoffs:
            outputs = [each for each in _new_items(result) if each["type"] != "function_call"]
            self._record.update({"items": outputs, "is_settled": True})
            self._note_handoff(result, hooks, handoffs)
            return [*_settled_calls(handoffs, outputs), _GO_ON]
        if "agent_end" not in hooks.seen:
            return []
        self._record["is_settled"] = True
        # A steer that this step took in has yet to reach a model.
        return [*_output(result.final_output), _GO_ON if self._transcript.unchecked else _DONE]

    async def _ask(self, final_request: str | None) -> None:
        await self._setup.servers.connect(servers := servers_of(self._agent))
        if self._last and self._setup.config.tool_error_formatter:
            self._record["rejections"] = await approvals.formatted_rejections(
                self._last, self._setup.config, self._context
            )
        while True:
            try:
                await self._call_model(final_request)
                return
            except ModelError as error:
                if self._display.has_begun or not await self._history.leave_out(error):
                    raise
                self._transcript = Transcript(self._history, self._setup.graph, self._setup.config)
            except Exception:
                if self._display.has_begun or not await self._setup.servers.drop_dead(servers):
                    raise
                raise connection_lost() from None

    async def _call_model(self, final_request: str | None) -> None:
        transcript, name = self._transcript, self._setup.model_name(self._agent)
        if self._last and not final_request:
            self._record["cleared"] = self._last.exchange.key
        run_input, added = await transcript.prompt(
            self._context, self._setup.filter_for, self._record
        )
        request = [{"content": final_request, "role": "user"}] if final_request else []
        items = [*run_input, *added, *request]
        starts = {"agent_start"} if transcript.has_new_agent else set()
        hooks = self._hooks({*starts, "llm_start", "llm_end", "agent_end"}, run_input)
        if self._setup.config.run_handoff_input_guardrails and transcript.turns and starts:
            hooks.guardrails = self._agent.input_guardrails
        spending = Spending(self._context.usage)

        def count(estimate: Usage) -> None:
            if not spending.report(self._step, name) and "llm_start" in hooks.seen:
                self._step.add_usage(estimate)

        reply = self._reply(items, hooks, is_last=bool(final_request))
        await self._step.pipe(metered(reply, name, items, count))
        self._record["usage"] = spending.counts

    async def _reply(
        self, items: list[Item], hooks: StepHooks, *, is_last: bool
    ) -> AsyncGenerator[Chunk, None]:
        agent, config = self._asking(is_last=is_last)
        limit = self._setup.max_turns
        has_turn = is_last or limit is None or len(self._transcript.turns) < limit
        tripped: list[InputGuardrailResult] = []

        def trip(verdict: InputGuardrailResult) -> None:
            tripped.append(verdict)
            result.cancel()  # or the SDK would wait for the end of the model's reply

        for owner in (agent, config):
            guardrails = owner.input_guardrails or ()
            owner.input_guardrails = [_watched(each, self._agent, trip) for each in guardrails]
        result = self._start(agent, items, config, hooks, max_turns=None if has_turn else 0)
        try:
            async with aclosing(_raw_events(result)) as events:
                async for event in events:
                    yield ""  # any event shows that the model is not silent
                    for chunk in self._display.show(event):
                        yield chunk
        except Exception as error:
            if result.failure_stage != "model" or isinstance(
                error, InputGuardrailTripwireTriggered
            ):
                raise
            raise self._provider_error(error) from None
        if tripped:
            raise InputGuardrailTripwireTriggered(tripped[0])
        for chunk in self._conclude(result, hooks):
            yield chunk

    def _conclude(self, result: RunResultStreaming, hooks: StepHooks) -> Iterator[Chunk]:
        """Store the reply's items under the log's ids, and show those that have not streamed."""
        items, ids = _new_items(result), {}
        asked = {
            each.raw_item.call_id for each in result.new_items if isinstance(each, HandoffCallItem)
        }
        calls = [item for item in items if item.get("type") == "function_call"]
        outputs = [item for item in items if item.get("type") == "function_call_output"]
        handoffs = [call for call in calls if call["call_id"] in asked]
        for call in calls:
            given = call["call_id"]
            call["call_id"] = ids[given] = self._display.id_for(given)
        for output in outputs:
            output["call_id"] = ids[output["call_id"]]
        self._record["items"] = items
        self._record["handoffs"] = [call["call_id"] for call in handoffs]
        self._record["on_client"] = [
            call["call_id"] for call in calls if call["name"] in self._offered_by_client
        ]
        self._record["is_settled"] = not result.interruptions
        self._note_handoff(result, hooks, handoffs)
        yield {"type": "start-step"}
        yield from self._display.close(items)
        answered = {output["call_id"] for output in outputs}
        for call in calls:
            if call["call_id"] not in answered and call not in handoffs:
                chunk = call_chunk(call["call_id"], call["name"], call["arguments"])
                yield chunk | self._marks(call["name"])
        yield from _settled_calls(calls, outputs)
        if "agent_end" not in hooks.seen:
            yield _GO_ON
            return
        is_said = any(item.get("type") == "message" for item in items)
        if not (is_said and isinstance(result.final_output, str)):
            yield from _output(result.final_output)
        yield _DONE

    def _asking(self, *, is_last: bool) -> tuple[Agent[Any], RunConfig]:
        """The agent and the configuration for a model call, at this point of the run."""
        original, config, transcript = self._agent, self._config(), self._transcript
        agent = copy_of(original, self._interrupt, self._client_tools)
        settings = config.model_settings or ModelSettings()
        if settings.retry is None and original.model_settings.retry is None:
            # This also turns off those of the provider's client. The loop retries, and shows it.
            settings = replace(settings, retry=ModelRetrySettings(max_retries=0))
        if original.reset_tool_choice and transcript.has_used_tools(original):
            settings = replace(settings, tool_choice=None)
            if original.model_settings.tool_choice is not None:
                agent.model_settings = replace(original.model_settings, tool_choice=None)
        if is_last and (original.tools or original.handoffs or original.mcp_servers):
            settings = replace(settings, tool_choice="none")
        if is_last and not (original.output_guardrails or config.output_guardrails):
            agent.output_type = None
        if not transcript.unchecked:
            config.input_guardrails = None
            agent.input_guardrails = []
        config.model_settings = settings
        return agent, config

    def _interrupt(self, tool: FunctionTool) -> None:
        """The runner pauses ahead of a call that needs approval. Its step asks the real rule."""
        tool.needs_approval, tool.tool_input_guardrails = True, None
        if tool.on_invoke_tool is _on_client:
            self._offered_by_client.add(tool.name)

    def _marks(self, name: str) -> dict[str, bool]:
        default = ToolPolicy(browser=name in self._offered_by_client)
        return self._setup.policies.get(name, default).marks

    def _config(self) -> RunConfig:
        config = self._setup.config_for(self._run)
        config.output_guardrails = guarding(self._agent, config.output_guardrails or ())
        if own := config.call_model_input_filter:
            config.call_model_input_filter = lambda data: own(replace(data, agent=self._agent))
        return replace(config, handoff_input_filter=None, nest_handoff_history=False)

    def _hooks(self, events: set[str], run_input: list[Item]) -> StepHooks:
        return StepHooks(self._setup.hooks, self._agent, events, run_input)

    def _start(
        self,
        agent: Agent[Any],
        items: list[Any],
        config: RunConfig,
        hooks: StepHooks,
        max_turns: int | None = None,
    ) -> RunResultStreaming:
        handlers: Any = self._setup.error_handlers
        return Runner.run_streamed(
            agent, items, self._context, max_turns, hooks, config, error_handlers=handlers
        )

    def _note_handoff(
        self, result: RunResultStreaming, hooks: StepHooks, calls: list[Item]
    ) -> None:
        if "handoff" in hooks.seen:
            if (name := result.last_agent.name) not in self._setup.graph.speakers:
                raise ConfigurationError(
                    f"A handoff led to the agent {name!r}, which the next step could not find. "
                    "List it in durable(agent, other_agents=[...])."
                )
            self._record.update({"agent": name, "handoff": calls[0]["name"]})

    def _provider_error(self, error: Exception) -> ModelError:
        failure = model_error(error, streaming=self._display.has_begun)
        if self._display.ending == "response.incomplete":  # as it would be again
            message = "The model's reply was cut off by its output limit or by a content filter"
            return ModelError(message, retryable=False, detail=failure.detail, billed=True)
        return failure

    def _final_error(self, error: AgentsException) -> Exception:
        """The SDK ends a run for each of these, so no other attempt is made."""
        if isinstance(error, MaxTurnsExceeded):
            limit = self._setup.max_turns
            return Reject(f"The agent reached its limit of {limit} model calls (max_turns).")
        if isinstance(error, ModelRefusalError):
            return ModelError("The model refused to answer", retryable=False)
        if isinstance(error, ModelBehaviorError):
            message = "The model's reply was not one that the agent can use"
            return ModelError(message, retryable=False, detail=str(error))
        return Reject(report_failure(error, what="The agent"))


async def _raw_events(result: RunResultStreaming) -> AsyncGenerator[Any, None]:
    """The model's events, in a run that ends with its first turn. Closing this stops the run."""
    events: Any = result.stream_events()
    async with aclosing(events):
        try:
            async for event in events:
                if event.type == "raw_response_event":
                    result.cancel("after_turn")
                    yield event.data
        except GeneratorExit:
            result.cancel()
            raise


def _watched(
    guardrail: InputGuardrail[Any],
    agent: Agent[Any],
    on_trip: Callable[[InputGuardrailResult], None],
) -> InputGuardrail[Any]:
    async def check(context: Any, _: Agent[Any], items: Any) -> Any:
        verdict = await guardrail.run(agent, items, context)
        if verdict.output.tripwire_triggered:
            on_trip(verdict)
        return verdict.output

    return InputGuardrail(check, guardrail.get_name(), guardrail.run_in_parallel)


def _client_tool(declared: ClientTool) -> FunctionTool:
    return FunctionTool(
        declared.name,
        declared.description,
        declared.parameters,
        _on_client,
        strict_json_schema=False,
    )


async def _on_client(context: Any, arguments: str) -> None:
    raise ConfigurationError("A client's tool runs on that client.")


def _handoff_name(handoff: Agent[Any] | Handoff[Any, Any]) -> str:
    return str(getattr(handoff, "tool_name", None) or Handoff.default_tool_name(handoff))


def _new_items(result: RunResultStreaming) -> list[Item]:
    return [dict(item) for item in result.to_input_list()[len(result.input) :]]


def _settled_calls(calls: list[Item], outputs: list[Item]) -> Iterator[Chunk]:
    """Those that the SDK has answered by itself: handoffs, and calls of unknown tools."""
    given = {output["call_id"]: output["output"] for output in outputs}
    for call in calls:
        if (key := call["call_id"]) in given:
            yield call_chunk(key, call["name"], call["arguments"])
            yield {"type": "tool-output-available", "toolCallId": key, "output": parsed(given[key])}


def _output(value: Any) -> Iterator[Chunk]:
    yield value if isinstance(value, str) else output_chunk(value)


def _results(reply: Reply) -> dict[str, PastCall]:
    """The calls that have a result, in the model's order."""
    return {
        key: call
        for key, call in reply.outcomes.items()
        if "output" in (call.saved or {}) or call.part["state"] == "output-available"
    }


def _return_type(tool: FunctionTool) -> Any:
    with suppress(AttributeError, NameError, TypeError):
        return get_type_hints(tool.__wrapped__).get("return", Any)
    return Any


def _typed(call: PastCall, kind: Any) -> Any:
    """A result as its tool returned it, as far as the tool's annotation tells."""
    value = (call.saved or {}).get("value", call.part.get("output"))
    with suppress(Exception):  # it may be an error's text, or of a type that pydantic cannot read
        return TypeAdapter(kind).validate_python(value)
    return value
