"""Usage: python -m benchmarks [MEASURE ...] [--scale 0.1] [--save]"""

import argparse
import asyncio
import gc
import resource
import time

import uvloop

from benchmarks import results
from benchmarks.figures import Effort, Figures
from benchmarks.measures import (
    cold,
    frames,
    frameworks,
    front_ends,
    growth,
    limits,
    release,
    stores,
    streams,
    token_cost,
    turns,
    waits,
)
from benchmarks.report import PAGE, PLOT, with_tables
from benchmarks.rig import Rig

MEASURES = {
    measure.__name__: measure
    for measure in (
        streams.latency,
        streams.load,
        streams.fanout,
        stores.stores,
        turns.overhead,
        turns.peer,
        turns.cost,
        turns.history,
        frameworks.pydantic,
        front_ends.sse,
        frames.frames,
        growth.length,
        cold.cold,
        growth.listing,
        growth.memory,
        growth.startup,
        release.release,
        token_cost.tokens,
        token_cost.crowd,
        token_cost.saturation,
        token_cost.jetstream,
        waits.suspensions,
        waits.queue,
        limits.noise,
        limits.large,
    )
}
_ALL = [name for name in MEASURES if name != "overhead"]  # `peer` includes it
_LONGEST_MEASURE_SECONDS = 600


async def measure(name: str, effort: Effort) -> Figures:
    """Each measure gets new processes and files, so that none inherits another's leftovers."""
    started, figures = time.monotonic(), Figures()
    async with Rig() as rig, asyncio.timeout(_LONGEST_MEASURE_SECONDS):
        await MEASURES[name](rig, effort, figures)
    print(f"{name} ({time.monotonic() - started:.0f} s)")
    for figure in sorted(figures):
        print(f"  {figure:48} {figures.median(figure):12,.2f}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog="\n".join(f"{name:11} {each.__doc__}" for name, each in MEASURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", default=_ALL, help="by default, all of them")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a smaller and rougher run")
    parser.add_argument("--save", action="store_true", help="update results.json and the docs")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    if options.save and options.scale != 1:
        parser.error("only figures at full scale can be saved")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    gc.freeze()  # or the viewers' own collections would count as latency
    for name in options.measures:
        figures = uvloop.run(measure(name, Effort(options.scale)))
        if options.save:
            results.save(figures)
    if options.save:
        from benchmarks.plot import draw  # needs matplotlib

        PAGE.write_text(with_tables(PAGE.read_text()))
        draw(results.load()[1], PLOT)


if __name__ == "__main__":
    main()
