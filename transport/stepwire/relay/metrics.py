"""What /metrics reports. Each relay has its own registry, so several can share a process."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stepwire.relay.protocol import Rejection

_PREFIX = "stepwire_relay_"


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.connections = Gauge(_PREFIX + "connections", "Open sockets.", registry=registry)
        self.channels = Gauge(_PREFIX + "channels", "Channels in memory.", registry=registry)
        self.unsaved_channels = Gauge(
            _PREFIX + "unsaved_channels",
            "Channels kept past the retention because the ledger lacks a part.",
            registry=registry,
        )
        self.publish_seconds = Histogram(
            _PREFIX + "publish_seconds",
            "From a publish's arrival to its acknowledgement.",
            buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1),
            registry=registry,
        )
        self.slow_readers = Counter(
            _PREFIX + "slow_readers", "Sockets dropped for not reading.", registry=registry
        )
        self._refusals = Counter(
            _PREFIX + "refusals", "Errors sent to clients, by code.", ["code"], registry=registry
        )
        for code in (40900, 42911, 42913, 42915, 50300):
            self._refusals.labels(code)

    def refused(self, rejection: Rejection) -> Rejection:
        self._refusals.labels(rejection.code).inc()
        return rejection
