"""Who asked for a run: `RunContext`, and the ledger record that holds their roles and claims."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from stepwire.errors import LedgerUnavailable
from stepwire.fold.run import Run, RunStatus
from stepwire.sessions.agent.run import asker_of
from stepwire.sessions.agent.view import SessionView
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Input
from stepwire.wire.identity import Caller, caller_id, derive_id, root_session
from stepwire.wire.ui import Part

CALLER_RECORD = "run.caller"
"""The kind of the record of who asked. A child's is in its root session, to be erased with it."""

worker_deps: ContextVar[Any] = ContextVar("stepwire.deps", default=None)


@dataclass(frozen=True)
class RunContext:
    """Where a run is, and who asked for it. Hooks and functions of the run get one.

    A sub-agent's is that of the run that began it all.
    """

    session: str
    """The session's name."""
    caller: str | None
    """The id of whoever asked for the run, even if someone else approved a call."""
    run_id: str
    _: KW_ONLY
    roles: Collection[str] = ()
    """That caller's roles."""
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """That caller's claims, as `authorize` gave them when the run was asked for."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the client sent with its message. A user can put anything there."""
    deps: Any = field(default=None, repr=False)
    """The value of the app's `lifespan`."""
    status: RunStatus | Literal["deleted"] = "active"
    """In `on_end`: `complete`, `cancelled`, `error`, or `deleted` if the session went first."""
    output: Any = field(default=None, repr=False)
    """In `on_suspend` and `on_end`: the typed output if the app has one, or else the final text."""
    error: str | None = None
    """In `on_end`: why the run failed, as viewers are told."""
    pending: Sequence[Part] = field(default=(), repr=False)
    """In `on_suspend`: the tool calls that wait for an answer."""


async def record_caller(feed: SavedFeed, event: Input, caller: Caller) -> None:
    """Keep what `authorize` said of an input's sender, for the run that will answer it."""
    if caller.roles or caller.claims:
        await put_caller(feed, feed.name, event.message_id, as_record(caller))


def as_record(caller: Caller) -> dict[str, Any]:
    return {"roles": sorted(caller.roles), "claims": dict(caller.claims)}


async def pass_on_caller(parent: SavedFeed, run: Run, child_session: str, input_id: str) -> None:
    """Have the child that will answer an input work for the caller of `run`."""
    if value := await _read(parent, run):
        await put_caller(parent, child_session, input_id, value)


async def context_of(feed: SavedFeed, run: Run, *, through_outage: bool = False) -> RunContext:
    """The context of a run of any session, on a worker.

    Args:
        through_outage: If the ledger is out, fail only the code that reads roles or claims.
    """
    try:
        known = await _read(feed, run)
    except LedgerUnavailable as outage:
        if not through_outage:
            raise
        unknown = _Unknown(outage)
        known = {"roles": unknown, "claims": unknown} | _metadata(feed, run)
    return RunContext(
        root_session(feed.name),
        caller_id(asker_of(run)),
        run.first_id,
        roles=known.get("roles", ()),
        claims=known.get("claims", {}),
        metadata=known.get("metadata", {}),
        deps=worker_deps.get(),
    )


class _Unknown(Mapping[str, Any]):
    """Stands for roles or claims that could not be read. To take it as empty could be unsafe."""

    def __init__(self, outage: LedgerUnavailable) -> None:
        self._outage = outage

    def __getitem__(self, key: str) -> Any:
        raise self._outage

    def __iter__(self) -> Iterator[str]:
        raise self._outage

    def __len__(self) -> int:
        raise self._outage

    def __repr__(self) -> str:
        return "<unknown>"


async def put_caller(feed: SavedFeed, session: str, input_id: str, value: dict[str, Any]) -> None:
    """Store who asks, for the run that will answer an input. The first to do so stands."""
    await feed.ledger.records.put_if_absent(*_place(session, input_id), value)


async def _read(feed: SavedFeed, run: Run) -> dict[str, Any]:
    record = await feed.ledger.records.get(*_place(feed.name, run.openings[0].input_id or ""))
    return _metadata(feed, run) | (record.value if record else {})


def _metadata(feed: SavedFeed, run: Run) -> dict[str, Any]:
    question = SessionView(feed).asked(run)
    return {"metadata": dict(question.metadata)} if question and question.metadata else {}


def _place(session: str, input_id: str) -> tuple[str, str, str]:
    return root_session(session), CALLER_RECORD, derive_id(session, input_id)
