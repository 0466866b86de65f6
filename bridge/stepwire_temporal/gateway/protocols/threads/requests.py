"""What the thread routes' requests may say. A field that would change the outcome is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepwire.errors import InvalidInput
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.caller_session import CallAnswer
from stepwire_temporal.gateway.http import Body, read_json
from stepwire_temporal.state import RunInput

Mode = Literal["values", "updates", "messages", "messages-tuple", "custom", "tools"]
Modes = Annotated[
    list[Mode], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
Json = dict[str, Any]

BREAKPOINT = "breakpoint"
"""The id of the interrupt that a run with no input passes."""


def unprocessable(problem: str) -> HTTPException:
    return HTTPException(422, problem)


@contextmanager
def invalid_as_unprocessable() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise unprocessable(str(error)) from None


class _Fields(Body):
    unserved: ClassVar[tuple[str, ...]] = ()

    @classmethod
    async def of(cls, request: Request) -> Self:
        """A request's fields: from the query of a GET, or else from the body."""
        if request.method == "GET":
            query = request.query_params
            given = {key: [value for value in query.getlist(key) if value] for key in query}
            return cls.parse({k: v[0] if len(v) == 1 else v for k, v in given.items() if v})
        return cls.parse(await read_json(request) if (await request.body()).strip() else {})

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if asked := [
            name for name in cls.unserved if isinstance(fields, dict) and fields.get(name)
        ]:
            raise unprocessable(f"This server does not support {', '.join(asked)}.")
        with invalid_as_unprocessable():
            return super().parse(fields)


class Page(_Fields):
    """Which part of a list to give."""

    limit: int = Field(10, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=1_000_000)


class NewThread(_Fields):
    """A request to create a thread."""

    unserved = ("supersteps", "ttl")

    thread_id: str | None = None
    metadata: Json = Field({})
    if_exists: Literal["raise", "do_nothing"] = "raise"


class Search(Page):
    """A search among the caller's threads."""

    unserved = ("extract",)

    metadata: Json = Field({})
    values: Json = Field({})
    ids: list[str] | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    sort_by: Literal["created_at", "updated_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"


class History(Page):
    """A request for a thread's earlier states."""

    unserved = ("metadata", "checkpoint")

    before: str | Json | None = None


class RunList(Page):
    """A request for a thread's runs."""

    status: str | None = None


class Join(_Fields):
    """A request to follow a run that has begun."""

    stream_mode: Modes | None = None
    cancel_on_disconnect: bool = False


class Cancellation(_Fields):
    """A request to stop a run."""

    wait: bool = False
    action: Literal["interrupt"] = "interrupt"


class Config(BaseModel):
    """The part of a run's `config` that is passed on."""

    configurable: Json = {}
    recursion_limit: int | None = Field(default=None, ge=1)


class Place(BaseModel):
    """What history adds to a checkpoint, which `useStream` sends back whole."""

    head: str | None = None
    """In the newest state's own checkpoint: the invocation that the client has seen."""
    reply: str | None = None
    """In a parent's: the run whose turn the state added. Empty if it may add others' too."""
    runs: int = Field(default=0, ge=0)
    """How many runs the thread had, which tells a second request from a repeat of the first."""


class Checkpoint(BaseModel):
    """The state that a run is to go on from."""

    thread_id: str | None = None
    checkpoint_id: str | None = None
    checkpoint_ns: Literal["", None] = None
    checkpoint_map: Place | None = None

    @property
    def is_implicit(self) -> bool:
        """Whether it stands for "the end". Older versions of `useStream` send one with each run.

        Other clients send a checkpoint to go back to it, and leave its `thread_id` in.
        """
        return bool(self.checkpoint_map and self.checkpoint_map.head and not self.thread_id)


class NewRun(_Fields):
    """A request to start a run, or to answer its interrupts."""

    unserved = ("webhook", "after_seconds", "interrupt_before", "interrupt_after")

    thread_id: str | None = None
    assistant_id: str | None = None
    agent_id: str | None = None
    input: Any = None
    messages: list[Json] | None = None
    command: Json = Field({})
    checkpoint: Checkpoint = Checkpoint()
    checkpoint_id: str | None = None
    config: Config = Config()
    context: Any = None
    metadata: Json = Field({})
    stream_mode: Modes = Field(["values"])
    multitask_strategy: Literal["enqueue", "interrupt", "reject"] = "enqueue"
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None

    @property
    def is_resolving(self) -> bool:
        """Whether it is Agent Chat UI's "mark as resolved"."""
        return self.command == {"goto": "__end__"}

    @property
    def cancels_on_disconnect(self) -> bool:
        """Agent Chat UI asks so with each answer, but a reload must not stop what it approved."""
        return self.on_disconnect == "cancel" and not (self.command and self.input == {})

    def file_bytes(self) -> int:
        """How much of the request is the base64 of the files in its last message."""
        match self.input:
            case {"messages": [*_, {"content": list(blocks)}]}:
                files = (each for each in blocks if isinstance(each, dict) and "mimeType" in each)
                return sum(len(data) for each in files if isinstance(data := each.get("data"), str))
        return 0

    def run_input(self) -> RunInput:
        """The run's input, with Agent Protocol's `messages` put where a graph expects them."""
        value = None if self.command and self.input == {} else self.input
        if self.messages is not None:
            if not isinstance(value, dict | None):
                raise unprocessable("With messages, the input must be an object.")
            value = (value or {}) | {"messages": self.messages}
        if not self.is_resolving and (unserved := self.command.keys() - {"resume"}):
            raise unprocessable(f"This server does not support command.{min(unserved)}.")
        if self.command and value is not None:
            raise unprocessable("Give an input or a command, not both.")
        return RunInput(value, self.config.model_dump(exclude_defaults=True), self.context)

    def decisions(self, approvals: list[Part]) -> dict[str, CallAnswer] | None:
        """What `command.resume` says to `approvals`, if it is the answer to their form."""
        match self.command:
            case {"resume": {"decisions": list(decisions)}} if approvals:
                if len(decisions) != len(approvals):
                    raise unprocessable(f"Give one decision for each of {len(approvals)} actions.")
                pairs = zip(approvals, decisions, strict=True)
                return {call["toolCallId"]: _decision(each) for call, each in pairs}
        return None

    def replies(self, calls: list[Part], interrupts: list[Json]) -> dict[str, CallAnswer]:
        """What `command.resume` says to each of `calls`, which the client knows as `interrupts`."""
        ids, given = [interrupt["id"] for interrupt in interrupts], self.command.get("resume")
        by_id = given if isinstance(given, dict) else {}
        named = set(by_id)
        # No one caller may be able to answer them all, if some are for a role.
        takes_some = named and any(call.get("approval", {}).get("approver") for call in calls)
        if named == set(ids) or (takes_some and named <= set(ids)):
            calls = [call for call, each in zip(calls, ids, strict=True) if each in named]
            values = [by_id[each] for each in ids if each in named]
        elif len(ids) == 1 and (self.command or ids == [BREAKPOINT]):
            values = [given]
        else:
            raise unprocessable(f"The run is interrupted. In command.resume, answer each of {ids}.")
        pairs = zip(calls, values, strict=True)
        return {call["toolCallId"]: _reply(call, value) for call, value in pairs}


def _reply(call: Part, value: Any) -> CallAnswer:
    if call["state"] != "approval-requested":
        return CallAnswer("result", value)
    match value:
        case bool(approved) | {"approved": bool(approved)}:
            reason = value.get("reason") if isinstance(value, dict) else None
            return CallAnswer("approved" if approved else "denied", reason and str(reason))
        case {"decisions": [decision]}:
            return _decision(decision)
    raise unprocessable('Answer an approval with true, false or {"approved": ..., "reason": ...}.')


def _decision(decision: Any) -> CallAnswer:
    match decision:
        case {"type": "approve"}:
            return CallAnswer("approved")
        case {"type": "reject"}:
            reason = decision.get("message")
            return CallAnswer("denied", reason and str(reason))
        case {"type": "edit"}:
            raise unprocessable(
                "A call runs only as the model made it. Reject it, and say what to change."
            )
    raise unprocessable('A decision is {"type": "approve"} or {"type": "reject", "message": ...}.')
