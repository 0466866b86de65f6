"""The tables of the docs, made from the saved figures."""

import operator
import re
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import results
from benchmarks.figures import Figures
from benchmarks.rig import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
PLOT = ROOT / "docs" / "images" / "benchmarks.svg"

Row = Sequence[str]

_BOUNDS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}
_COMPARISON_HEAD = "Measure", "stepwire", "Against", "Ratio", "Target", "Met"
_SPANS = {
    "first_token": "POST to first token",
    "tool": "Tool result to next model request",
    "token": "Token, model's socket to viewer",
}


def with_tables(page: str) -> str:
    """The page, with each of its marked sections filled in afresh."""
    machine, figures = results.load()
    tables = {
        "targets": _targets,
        "pydantic": _pydantic,
        "streams": _streams,
        "sse": _sse,
        "frames": _frames,
        "stores": _stores,
        "length": _length,
        "cold": _cold,
        "cpu": _cpu,
        "waits": _waits,
        "noise": _noise,
        "large": _large,
    }

    def filled(section: re.Match[str]) -> str:
        name = section[1]
        text = machine if name == "machine" else _table(tables[name](figures))
        return f"<!-- {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", filled, page, flags=re.DOTALL)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 or value == int(value) else f"{value:.{1 + (value < 2)}f}"


def _table(rows: Iterator[Row]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def _comparison(
    figures: Figures, what: str, ours: str, against: str, other: str, unit: str, target: str
) -> Row:
    """A target is `at most Nx`, `at least Nx`, `at least Nx below`, or empty."""
    mine, theirs = figures.median(ours), figures.median(other)
    values = f"{_number(mine)} {unit}", f"{against}: {_number(theirs)} {unit}"
    if not target:
        return what, *values, f"{_number(mine / theirs)}x", "", ""
    bound, limit, below = re.fullmatch(r"(\D+) ([\d.]+)x( below)?", target).groups("")
    ratio = theirs / mine if below else mine / theirs
    met = "yes" if _BOUNDS[bound](ratio, float(limit)) else "**no**"
    return what, *values, f"{_number(ratio)}x{below}", target, met


def _targets(figures: Figures) -> Iterator[Row]:
    row = partial(_comparison, figures)

    def limit(what: str, name: str, most: float, unit: str) -> Row:
        value = figures.median(name)
        met = "yes" if value < most else "**no**"
        return what, f"{_number(value)} {unit}", "", "", f"under {most} {unit}", met

    yield _COMPARISON_HEAD
    yield from _tokens(figures)
    for what, streams, against, other, target in (
        ("1 stream", "one", "Workflow Streams", "workflow_streams", "at least 12x below"),
        ("20 streams", "twenty", "Workflow Streams", "workflow_streams", "at least 50x below"),
    ):
        ours, theirs = f"latency.{streams}.stepwire.p50", f"latency.{streams}.{other}.p50"
        yield row(f"Token p50, {what}", ours, against, theirs, "ms", target)
    ours, sqlite = "stores.one.postgres.p50", "stores.one.sqlite.p50"
    yield row("Token p50 on PostgreSQL, 1 stream", ours, "SQLite", sqlite, "ms", "at most 2x")
    yield limit("Token p99, 200 streams with no model", "load.p99", 250, "ms")
    what = "Deliveries to 1,000 subscribers"
    yield row(what, "fanout.stepwire", "bare hub", "fanout.hub", "a second", "at least 0.7x")
    for span, target in {"first_token": "at most 1.6x", "tool": "at most 1.75x"}.items():
        ours, empty = f"turn.{span}.stepwire", f"turn.{span}.empty"
        yield row(_SPANS[span], ours, "empty activities", empty, "ms", target)
    what, peer = "POST to first token, `stepwire start`", figures.faster_peer("turn.first_token")
    yield row(what, "turn.first_token.start", "TypeScript", peer, "ms", "at most 0.5x")
    for turn, suffix, target in (
        ("turn", "", "under 0.9x"),
        ("turn_300", ", turn 300", "at most 0.5x"),
    ):
        for span, what in _SPANS.items():
            peer = figures.faster_peer(f"{turn}.{span}")
            against = "TypeScript, " + ("in memory" if peer.endswith("memory") else "our relay")
            yield row(what + suffix, f"{turn}.{span}.stepwire", against, peer, "ms", target)
    for what, name, unit, target in (
        ("Start to open step", "warm.{}.ms", "ms", "at most 1.5x"),
        ("Browser's first paint", "paint.{}", "ms", "at most 1.5x"),
        ("Channel history read, cold worker", "cold.{}.history_read", "messages", "at most 1x"),
    ):
        long, short = (f"length.{name.format(label)}" for label in ("long", "short"))
        yield row(f"{what}, turn 1,000", long, "turn 10", short, unit, target)
    what, against = "Workflow history, 5,000 tokens and 50 viewers", "10 and 1"
    yield row(what, "history.large.events", against, "history.small.events", "events", "at most 1x")
    what, name = "Gateway's CPU for a list of 50, 10,000 conversations", "listing.cpu.{}.gateway"
    yield row(what, name.format("many"), "100", name.format("few"), "ms", "at most 1.2x")
    for role in ("relay", "worker"):
        what, name = f"Memory of the {role}, 10,000 sessions", f"memory.{role}"
        yield row(what, f"{name}.many", "1,000", f"{name}.few", "MiB", "at most 1.2x")
    for what, name, unit, target in (
        ("A worker's start", "start", "s", "at most 0.4x"),
        ("A worker's memory", "memory", "MiB", "at most 0.5x"),
        ("CPU for a model call", "call", "ms", "at most 0.4x"),
        ("A worker's CPU for a plain turn", "turn", "ms", "at most 0.5x"),
    ):
        ours, theirs = f"release.{name}.now", f"release.{name}.released"
        yield row(what, ours, "0.1.0", theirs, unit, target)
    yield limit("`stepwire --help`", "startup.help", 0.5, "s")
    yield limit("`import stepwire`", "startup.import", 0.5, "s")


def _tokens(figures: Figures) -> Iterator[Row]:
    row = partial(_comparison, figures)

    def beside_release(what: str, name: str, unit: str, target: str = "") -> Row:
        return row(what, name.format("now"), "0.1.0", name.format("released"), unit, target)

    yield beside_release("Token p50, 200 `Agent` streams", "crowd.{}.p50", "ms", "at most 0.25x")
    yield beside_release("Token p99, 200 `Agent` streams", "crowd.{}.p99", "ms", "at most 0.3x")
    yield beside_release("Token p50, 20 `Agent` streams", "tokens.{}.p50", "ms")
    yield beside_release("Token p99, 20 `Agent` streams", "tokens.{}.p99", "ms", "at most 0.25x")
    yield beside_release("CPU for a token, 20 streams", "tokens.{}.cpu.all", "µs", "at most 0.4x")
    what, name = "The relay's CPU for a token, 1 stream", "jetstream.{}.cpu.server"
    ours, theirs = name.format("stepwire"), name.format("nats")
    yield row(what, ours, "NATS JetStream", theirs, "µs", "at most 2.5x")
    ours, theirs = "latency.one.stepwire.p50", "latency.one.hub.p50"
    yield row("Token p50, 1 stream", ours, "bare hub", theirs, "ms", "at most 2x")


def _pydantic(figures: Figures) -> Iterator[Row]:
    yield _COMPARISON_HEAD
    setups = {"streaming": "with a stream", "silent": "with no stream"}
    for what, name, others, unit, target in (
        ("Request to first token", "first_token", ["streaming"], "ms", "at most 1x"),
        (_SPANS["tool"], "tool", setups, "ms", "at most 1x"),
        ("Workflow history, 50 tool calls", "history", setups, "kB", "at most 0.1x"),
    ):
        for other in others:
            ours, theirs = f"pydantic.{name}.stepwire", f"pydantic.{name}.{other}"
            yield _comparison(figures, what, ours, setups[other], theirs, unit, target)


def _streams(figures: Figures) -> Iterator[Row]:
    yield "Streams at 50 tokens/s", "p50, ms", "p99, ms", "Tokens in an append"
    names = {str(count): f"saturation.{count}" for count in (50, 100, 150, 400)}
    for what, name in names.items():
        columns = ("p50", "p99", "tokens_per_append")
        yield what, *(_number(figures.median(f"{name}.{column}")) for column in columns)


def _sse(figures: Figures) -> Iterator[Row]:
    long_reply = "Long reply, first and last fifth: p50, ms", "The gateway's CPU a token, ms"
    yield "Token, model's socket to", "p50, ms", "p99, ms", "Ratio", "At most 1.5x", *long_reply
    own = figures.median("sse.own.p50")
    yield "our own client", _number(own), _number(figures.median("sse.own.p99")), *[""] * 4
    for what, name in {"`useChat`": "use_chat", "AG-UI": "ag_ui", "`useStream`": "threads"}.items():
        p50, p99, *long = (
            figures.median(f"sse.{name}.{column}")
            for column in ("p50", "p99", "start.p50", "end.p50", "start.cpu", "end.cpu")
        )
        met = "yes" if p50 <= 1.5 * own else "**no**"
        pairs = (" and ".join(map(_number, pair)) for pair in (long[:2], long[2:]))
        yield what, _number(p50), _number(p99), f"{_number(p50 / own)}x", met, *pairs


def _frames(figures: Figures) -> Iterator[Row]:
    yield "The page's CPU, ms", "10 messages", "1,000 messages", "Ratio", "At most 1.5x"
    for what, name in {"A frame while a reply streams": "frame", "A whole turn": "turn"}.items():
        short, long = (figures.median(f"frames.{name}.{label}") for label in ("short", "long"))
        met = "yes" if long <= 1.5 * short else "**no**"
        cells = _number(short), _number(long), f"{_number(long / short)}x"
        yield what, *cells, met if name == "frame" else ""


def _stores(figures: Figures) -> Iterator[Row]:
    yield "Store", "1 stream: p50, ms", "p99", "Ratio", "20 streams: p50, ms", "p99", "Ratio"
    for what, store in {
        "SQLite": "sqlite",
        "PostgreSQL": "postgres",
        "PostgreSQL, across two relays": "postgres_across",
        "Valkey": "valkey",
        "Valkey, across two relays": "valkey_across",
    }.items():
        cells = []
        for streams in ("one", "twenty"):
            p50, p99 = (figures.median(f"stores.{streams}.{store}.{p}") for p in ("p50", "p99"))
            ratio = p50 / figures.median(f"stores.{streams}.sqlite.p50")
            cells += [_number(p50), _number(p99), f"{_number(ratio)}x"]
        yield what, *cells


def _length(figures: Figures) -> Iterator[Row]:
    yield "", "Turn 10", "Turn 1,000"
    for what, name in {
        "POST to model request, whole `Agent`, ms": "agent.{}.ms",
        "Messages in that request": "agent.{}.messages",
        "Start to open step on a cold worker, ms": "cold.{}.ms",
        "Channel history read in a turn by a warm worker, messages": "warm.{}.history_read",
    }.items():
        names = (f"length.{name.format(label)}" for label in ("short", "long"))
        yield what, *(_number(figures.median(each)) for each in names)


def _cold(figures: Figures) -> Iterator[Row]:
    long_prompt = "Turn 2,000, with 1,000 in the prompt"
    yield "", "Turn 10", "Turn 100", "Turn 10,000", "Ratio", "At most 2x", long_prompt
    for what, name, against in (
        ("A cold relay's first publish, ms", "relay", "10"),
        ("A cold gateway's answer to a POST, ms", "gateway", "10"),
        ("POST to model request on a cold worker, ms", "worker", "10"),
        ("The session's fold in a gateway, KiB", "memory.gateway", "100"),
        ("The session's fold in a worker, KiB", "memory.worker", "100"),
        ("Messages in the prompt", "messages", None),
        ("Publish to model request with no snapshot yet, ms", "no_snapshot", None),
    ):
        labels = "10", "100", "long", "long_prompt"
        values = {label: figures.median(f"cold.{name}.{label}") for label in labels}
        verdict = ["", ""]
        if against:
            ratio = values["long"] / values[against]
            verdict = [f"{_number(ratio)}x turn {against}", "yes" if ratio <= 2 else "**no**"]
        *cells, last = map(_number, values.values())
        yield what, *cells, *verdict, last


def _cpu(figures: Figures) -> Iterator[Row]:
    roles = ("worker", "relay", "gateway", "temporal")
    yield "CPU, ms", *(role.capitalize() for role in roles), "The model and the viewers"
    for what, name in {
        "A turn with one model call": "turn",
        "A turn with a tool call and two model calls": "tool_turn",
    }.items():
        yield what, *(_number(figures.median(f"cpu.{name}.{role}")) for role in roles), ""
    for what, name in {
        "1,000 tokens, in 20 streams": "tokens.now",
        "The same on 0.1.0": "tokens.released",
        "1,000 tokens, in 200 streams": "crowd.now",
    }.items():
        values = (figures.median(f"{name}.cpu.{role}") for role in (*roles, "harness"))
        yield what, *map(_number, values)


def _waits(figures: Figures) -> Iterator[Row]:
    yield "Measure", "Value"
    for what, name in {
        "Workflows asleep, for 1,000 suspended runs": "suspensions.sleeping_workflows",
        "Their pending activities at one moment": "suspensions.pending_activities",
        "Temporal calls a second, for them all": "suspensions.calls_per_second",
        "POST to first token with no suspended run, ms": "suspensions.first_token.none",
        "POST to first token beside the 1,000, ms": "suspensions.first_token.many",
        "Temporal calls a second, for each of 50 queued messages": "queue.calls_per_message_second",
        "A run's end to the next one's first step, p50, ms": "queue.next_step_ms.p50",
        "The same behind a terminated workflow, ms": "queue.next_step_ms.after_terminate",
    }.items():
        yield what, _number(figures.median(name))


def _noise(figures: Figures) -> Iterator[Row]:
    yield "Another caller floods with", "p50, ms", "p90, ms", "Slowest, ms", "Ratio", "At most 2x"
    for what, kind in {
        "nothing": "none",
        "requests": "requests",
        "messages to one session": "queue",
        "messages to new sessions": "sessions",
        "steers on the channel": "steers",
    }.items():
        times = [figures.median(f"noise.{kind}.{column}") for column in ("p50", "p90", "max")]
        ratio = times[0] / figures.median("noise.none.p50")
        met = "yes" if ratio <= 2 else "**no**"
        yield what, *map(_number, times), f"{_number(ratio)}x", met


def _large(figures: Figures) -> Iterator[Row]:
    yield "At a gateway", "Added memory, MiB", "Slowest `/healthz`, ms", "Takes, s"
    for what, name in {
        "Three exports of 96 MiB of files": "exports",
        "The history of a thread of 1,000 turns, `limit=1000`": "history",
        "500 bodies that stall at 900 kB": "bodies",
    }.items():
        columns = ("added_mb", "longest_pause_ms", "seconds")
        yield what, *(_number(figures.median(f"large.{name}.{column}")) for column in columns)
