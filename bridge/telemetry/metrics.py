"""Prometheus metrics. Every label's values come from the configuration or from a fixed set."""

import asyncio
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, disable_created_metrics
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REFUSALS = Counter(
    "mcp_bridge_refusals",
    "Requests and questions that the bridge refused, by limit or reason.",
    ["upstream", "reason"],
    registry=REGISTRY,
)
HANDSHAKES = Counter(
    "mcp_bridge_handshakes",
    "Attempts to open an upstream session.",
    ["upstream", "outcome"],
    registry=REGISTRY,
)
RECONNECTS = Counter(
    "mcp_bridge_reconnects",
    "Upstream sessions and standing streams that were lost and opened again.",
    ["upstream"],
    registry=REGISTRY,
)
_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, INF)
_LEVELS = {
    "calls": "Calls in flight upstream.",
    "sessions": "Open upstream sessions.",
    "parked_calls": "Calls that wait for a retry.",
    "listeners": "Open notification streams.",
    "tasks": "Tasks, running or finished.",
    "upstream_modern": "1 if the upstream speaks 2026-07-28 itself.",
}


class _Requests(Collector):
    """Plain numbers, since the library's own metrics take three locks for each request."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, ...], int] = defaultdict(int)
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)
        self._buckets: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(_BOUNDS))

    def count(self, upstream: str, era: str, method: str, outcome: str, seconds: float) -> None:
        self._outcomes[upstream, era, method, outcome] += 1
        self._seconds[upstream, method] += seconds
        self._buckets[upstream, method][bisect_left(_BOUNDS, seconds)] += 1

    def collect(self) -> Iterable[Metric]:
        requests = CounterMetricFamily(
            "mcp_bridge_requests",
            "Requests from clients, by the client's era and by outcome.",
            labels=["upstream", "era", "method", "outcome"],
        )
        for labels, count in self._outcomes.items():
            requests.add_metric(labels, count)
        duration = HistogramMetricFamily(
            "mcp_bridge_request_duration_seconds",
            "Time from a request's arrival to its answer.",
            labels=["upstream", "method"],
        )
        for labels, counts in self._buckets.items():
            buckets = zip(map(floatToGoString, _BOUNDS), accumulate(counts), strict=True)
            duration.add_metric(labels, list(buckets), self._seconds[labels])
        return requests, duration


REQUESTS = _Requests()
REGISTRY.register(REQUESTS)


class Levels(Collector):
    """Gauges that are read when scraped, and so cost nothing per call."""

    def __init__(self, upstreams: Mapping[str, Mapping[str, int]]) -> None:
        self._upstreams = upstreams

    def collect(self) -> Iterable[GaugeMetricFamily]:
        for level, description in _LEVELS.items():
            gauge = GaugeMetricFamily(f"mcp_bridge_{level}", description, labels=["upstream"])
            for name, levels in self._upstreams.items():
                gauge.add_metric([name], levels[level])
            yield gauge
        tasks, blocks = len(asyncio.all_tasks()), sys.getallocatedblocks()
        yield GaugeMetricFamily("mcp_bridge_allocated_blocks", "Blocks of memory in use.", blocks)
        yield GaugeMetricFamily("mcp_bridge_event_loop_tasks", "Tasks of the event loop.", tasks)
