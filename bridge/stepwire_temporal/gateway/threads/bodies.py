"""What requests may say. A field that would change the outcome is refused, never ignored."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepwire_temporal.gateway.http import read_json

Mode = Literal["values", "updates", "messages", "messages-tuple", "custom"]
Modes = Annotated[
    list[Mode], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
Json = dict[str, Any]


def unprocessable(problem: str) -> HTTPException:
    return HTTPException(422, problem)


class Body(BaseModel):
    unserved: ClassVar[tuple[str, ...]] = ()

    @classmethod
    async def of(cls, request: Request) -> Self:
        """From the query of a GET, or else from the body."""
        if request.method == "GET":
            query = request.query_params
            given = {key: [value for value in query.getlist(key) if value] for key in query}
            return cls.parse({k: v[0] if len(v) == 1 else v for k, v in given.items() if v})
        is_empty = not (await request.body()).strip()
        return cls.parse({} if is_empty else await read_json(request))

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise unprocessable("The body must be a JSON object.")
        if asked := [name for name in cls.unserved if fields.get(name)]:
            raise unprocessable(f"This server does not support {', '.join(asked)}.")
        try:
            return cls.model_validate({k: v for k, v in fields.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise unprocessable(f"{place}: {first['msg']}.") from None


class Page(Body):
    limit: int = Field(10, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=1_000_000)


class NewThread(Body):
    unserved = ("supersteps", "ttl")

    thread_id: str | None = None
    metadata: Json = {}
    if_exists: Literal["raise", "do_nothing"] = "raise"


class Search(Page):
    unserved = ("extract",)

    metadata: Json = {}
    values: Json = {}
    ids: list[str] | None = None
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    sort_by: Literal["created_at"] = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"


class History(Page):
    unserved = ("metadata", "checkpoint")

    before: str | Json | None = None


class RunList(Page):
    status: str | None = None


class Join(Body):
    stream_mode: Modes = ["values"]
    cancel_on_disconnect: bool = False


class Cancellation(Body):
    wait: bool = False
    action: Literal["interrupt"] = "interrupt"


class Config(BaseModel):
    configurable: Json = {}
    recursion_limit: int | None = Field(default=None, ge=1)


class NewRun(Body):
    unserved = (
        *("webhook", "after_seconds", "checkpoint", "checkpoint_id"),
        *("interrupt_before", "interrupt_after"),
    )

    thread_id: str | None = None
    assistant_id: str | None = None
    agent_id: str | None = None
    input: Any = None
    messages: list[Json] | None = None
    command: Json = {}
    config: Config = Config()
    context: Any = None
    metadata: Json = {}
    stream_mode: Modes = ["values"]
    multitask_strategy: Literal["enqueue", "interrupt", "reject"] = "enqueue"
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] | None = None

    @property
    def whole_input(self) -> Any:
        """With Agent Protocol's separate `messages` put where a graph expects them."""
        if self.messages is None:
            return self.input
        if not isinstance(self.input, dict | None):
            raise unprocessable("With messages, the input must be an object.")
        return (self.input or {}) | {"messages": self.messages}
