"""What the measures found: for each name, one value from each round."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.rig import cpu_ms
from stepwire_temporal.devtools.servers import Process

T = TypeVar("T")


@dataclass(frozen=True)
class Effort:
    """How much a run does. The smallest only shows that the harness works."""

    scale: float = 1

    def of(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))


class Figures(dict[str, list[float]]):
    def add(self, name: str, value: float) -> None:
        self.setdefault(name, []).append(round(value, 3))

    def add_latencies(self, name: str, latencies: Sequence[float]) -> None:
        self.add(f"{name}.p50", statistics.median(latencies))
        self.add(f"{name}.p99", statistics.quantiles(latencies, n=100, method="inclusive")[-1])

    def median(self, name: str) -> float:
        return statistics.median(self[name])

    def faster_peer(self, name: str) -> str:
        """The name of the TypeScript stack's figure on whichever relay suited it better."""
        return min(f"{name}.peer_memory", f"{name}.peer_relay", key=self.median)

    @contextmanager
    def cpu(self, name: str, processes: Mapping[str, Process], per: float) -> Iterator[None]:
        """Add the CPU milliseconds that each process spends in the block, divided by `per`."""
        before = {role: cpu_ms(process.pid) for role, process in processes.items()}
        yield
        for role, process in processes.items():
            self.add(f"{name}.{role}", (cpu_ms(process.pid) - before[role]) / per)


def interleaved(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Each contender once a round, with a different one first each time."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from [*contenders[first:], *contenders[:first]]
