"""/metrics, /healthz and /readyz."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import ThreadingTCPServer
from typing import Final

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.service.monitor import Monitor

_PREFIX: Final = "dedup_transforms_"


class _Metrics(Collector):
    """The names are those on Flink. A figure that is not known is left out."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        monitor, job, plan = self._monitor, self._monitor.job, self._monitor.plan
        counts, ledger = job.counts, job.ledger
        counters = {
            "kafka_commits": ("Transactions", counts["kafka_commits"]),
            "keys_forgotten": ("Keys forgotten", ledger.forgotten),
            "keys_evicted": ("Keys that --max-keys forced out", ledger.evicted),
        }
        for output in (verdict.output for verdict in plan.settings.verdicts):
            name = "latest" if output == "unique" and plan.settings.keeps_latest else output
            counters[name] = ("Records of this output", counts[output])
        for name in ("written", "failed") if plan.outputs.insert else ():
            counters[f"sql_{name}"] = (f"Rows {name}", counts[f"sql_{name}"])
        for name, (meaning, count) in counters.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, count)

        watermark = job.last.watermark if job.last else NEVER
        stalled = monitor.seconds_since(job.stalled_since) or 0
        gauges = {
            "keys_held": ("Keys held now", len(ledger)),
            "watermark_ms": ("The watermark", None if watermark == NEVER else watermark // 1000),
            "watermark_stalled_seconds": (
                "Since records came with the watermark still",
                stalled * (stalled > 30),
            ),
            "kafka_lag": ("Offsets of the input that are not committed", monitor.lag),
            "kafka_lag_seconds": ("How long the oldest of them has waited, at most", monitor.lag_seconds),
            "kafka_reachable": ("Whether the brokers answer", monitor.is_reachable),
            "last_commit_age_seconds": (
                "Since any replica committed",
                monitor.seconds_since(job.committed_at),
            ),
        }
        for name, (meaning, level) in gauges.items():
            if level is not None:
                yield GaugeMetricFamily(_PREFIX + name, meaning, level)

        meaning = "How much more lateness the late records needed"
        yield SummaryMetricFamily(_PREFIX + "late_by_ms", meaning, counts["late"], counts["late_by_ms"])
        roles, own = GaugeMetricFamily(_PREFIX + "role", "1 for its role", labels=["role"]), monitor.role
        for role in ("active", "standby", "restoring"):
            roles.add_metric([role], role == own)
        yield roles


@contextmanager
def serving(host: str, port: int, monitor: Monitor) -> Iterator[None]:
    """Raises OSError if the address can't be had."""
    probes = {"/healthz": lambda: monitor.is_healthy, "/readyz": lambda: monitor.role != "restoring"}

    class Handler(MetricsHandler):
        registry, timeout = CollectorRegistry(), 10

        def do_GET(self) -> None:
            if (path := self.path.partition("?")[0]) == "/metrics":
                return super().do_GET()
            self.send_response(404 if path not in probes else 200 if probes[path]() else 503)
            self.end_headers()

        def handle(self) -> None:
            with suppress(ConnectionError):  # a probe that gave up
                super().handle()

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    Handler.registry.register(_Metrics(monitor))
    ProcessCollector(registry=Handler.registry)
    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
