"""What the host takes from a graph's guest: the driver's events, with nothing else in them.

None has a field for a thread, a run or a caller. Those come from the guest's identity alone.
"""

from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from stepwire_temporal.adapters.langgraph.driver.protocol import Event
from stepwire_temporal.sandbox.identity import Denied

_Key = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
_Task = Annotated[str, Field(pattern=r"^[0-9a-f-]{32,36}$")]
_Name = Annotated[str, Field(max_length=1000)]


class _Plain(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Text(_Plain):
    type: Literal["text-delta", "reasoning-delta"]
    id: _Name
    delta: Any

    def model_post_init(self, _: Any) -> None:
        if not isinstance(self.delta, str):  # pydantic's own check refuses half a character
            raise ValueError("not text")


class _Tool(_Plain):
    """Never one for a client to run or to approve."""

    type: Literal["tool-input-available", "tool-output-available", "tool-output-error"]
    toolCallId: _Name
    providerExecuted: Literal[True]
    toolName: _Name = ""
    input: Any = None
    output: Any = None
    errorText: str = ""


class _Usage(_Plain):
    type: Literal["finish-step"]
    usage: dict[_Key, Annotated[int, Field(ge=0, lt=2**40)]]


class _Output(_Plain):
    type: Literal["output"]
    task: _Task
    node: _Name
    chunk: Annotated[_Text | _Tool | _Usage, Field(discriminator="type")] | None


class _Custom(_Plain):
    type: Literal["custom"]
    data: Any


class _State(_Plain):
    checkpoint_id: _Name
    values: Any
    next: list[_Name]
    hidden: list[_Name]


class _Save(_Plain):
    type: Literal["save"]
    changes: dict[_Key, str | None]
    task: _Task | None
    state: _State | None
    hold: bool


class _Interrupt(_Plain):
    id: _Key
    value: Any
    fingerprint: _Name
    response_schema: Any = None


class _End(_Plain):
    type: Literal["end"]
    state: _State
    interrupts: list[_Interrupt]


class _Handled(_Plain):
    type: Literal["handled"]
    error_type: _Name
    traceback: str
    reference: _Key


class _Failure(_Plain):
    type: Literal["failure"]
    shown: str | None
    error_type: _Name
    traceback: str
    final: bool


_EVENT: TypeAdapter[Any] = TypeAdapter(
    Annotated[_Output | _Custom | _Save | _Handled | _End | _Failure, Field(discriminator="type")]
)


def checked_event(body: Any) -> Event:
    try:
        _EVENT.validate_python(body)
    except ValidationError:
        raise Denied("it is not an output or a checkpoint of the guest's own thread") from None
    return cast(Event, body)
