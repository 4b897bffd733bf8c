"""What `/metrics` shows. In a cluster, each server shows its own share."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..cluster import ClusterService
from ..engine.catalog import Catalog
from ..standby import Pair
from ..tables.base import Table
from ..tables.refusals import Refusal
from ..tables.sparse.table import SparseTable
from ..tables.trainable import Trainable
from .context import RequestContext
from .handler import OperationHandler

_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600]
# By the name of the figure, in a table's stats or activity.
_OF_TABLES: dict[str, tuple[Any, str, str]] = {
    "rows": (GaugeMetricFamily, "table_rows", "Rows, or a dense table's weights."),
    "bytes": (GaugeMetricFamily, "table_bytes", "Memory of rows, state, index and journals."),
    "disk_bytes": (GaugeMetricFamily, "table_disk_bytes", "The files of a table on disk."),
    "hits": (CounterMetricFamily, "table_cache_hits", "Ids whose row was in memory."),
    "misses": (CounterMetricFamily, "table_cache_misses", "Ids whose row was read from disk."),
    "pending": (GaugeMetricFamily, "table_pending_ids", "Ids counted and not admitted yet."),
    "evicted": (CounterMetricFamily, "table_evicted_rows", "Rows evicted."),
    "pulls": (CounterMetricFamily, "table_pulls", "Pulls."),
    "pushes": (CounterMetricFamily, "table_pushes", "Pushes."),
    "ids_pulled": (CounterMetricFamily, "table_pulled_ids", "Ids pulled."),
    "ids_pushed": (CounterMetricFamily, "table_pushed_ids", "Ids pushed."),
    "refused": (CounterMetricFamily, "table_refused_gradients", "Pushes refused, as for a NaN."),
    "round": (GaugeMetricFamily, "barrier_round", "The open round."),
    "waited_seconds": (GaugeMetricFamily, "barrier_wait_seconds", "The open round's wait so far."),
}


class Metrics:
    def __init__(self, handler: OperationHandler, pair: Pair | None) -> None:
        self._handler = handler
        self._pair = pair
        self.registry = registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "paramserver", "registry": registry}
        self._seconds = Histogram(
            "request_seconds", "Requests' time.", ["route", "status"], buckets=_SECONDS, **own
        )
        self._refusals = Counter("refusals", "Operations and callers refused.", ["code"], **own)
        self._series: dict[tuple[str, int], Histogram] = {}
        self._received = self._sent = 0
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, request: RequestContext, status: int, sent: int, seconds: float) -> None:
        labels = request.route, status
        if labels not in self._series:
            self._series[labels] = self._seconds.labels(*labels)
        self._series[labels].observe(seconds)
        self._received += request.size
        self._sent += sent

    def observe_refusal(self, refusal: Refusal) -> None:
        self._refusals.labels(refusal.code).inc()
        table = self._handler.service.engine.catalog.tables.get(refusal.facts.get("table", ""))
        is_push = refusal.facts.get("op") in ("push_dense", "push_sparse")
        if is_push and isinstance(table, Trainable):
            table.activity.counts["refused"] += 1

    def collect(self) -> Iterator[Metric]:
        service, limiter = self._handler.service, self._handler.limiter
        engine = service.engine
        log, age = engine.log_writer.log, service.checkpoint_manager.seconds_since_save()
        yield CounterMetricFamily("paramserver_received_bytes", "In bodies.", self._received)
        yield CounterMetricFamily("paramserver_sent_bytes", "In bodies.", self._sent)
        if timer := service.timer:
            about = "Attempts of --checkpoint-every that failed."
            yield CounterMetricFamily(
                "paramserver_checkpoint_timer_failures", about, timer.failures
            )
        standing = (self._pair or service).standing()
        role = GaugeMetricFamily("paramserver_role", "1 for the role it has.", labels=["role"])
        role.add_metric([standing.role], 1)
        yield role
        for name, about, value in [
            (
                "lag_seconds",
                "How far it may be behind its source or primary.",
                standing.lag_seconds,
            ),
            ("ready", "1 if /readyz succeeds.", self._is_ready()),
            ("requests_under_way", "Against --max-requests.", limiter.requests),
            ("in_flight_bytes", "Against --max-in-flight.", limiter.in_flight),
            ("memory_bytes", "Against --max-memory.", engine.memory.used()),
            ("held_bytes", "Of those, held pushes: see --held-reserve.", engine.memory.held()),
            ("max_memory_bytes", "--max-memory.", limiter.limits.max_memory),
            ("log_bytes", "Since the last snapshot.", log.size if log else None),
            ("checkpoint_age_seconds", "Of the newest.", age),
            (
                "checkpoint_timer_failing",
                "1 if its last try failed.",
                bool(timer.error) if timer else None,
            ),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"paramserver_{name}", about, value)
        if self._pair is not None:
            yield from _of_pair(self._pair)
        if isinstance(service, ClusterService):
            yield from _of_placement(engine.catalog)
        yield from self._of_tables()

    def _is_ready(self) -> bool:
        try:
            (self._pair or self._handler.service).check_ready()
        except Refusal:
            return False
        return True

    def _of_tables(self) -> Iterator[Metric]:
        tables = [
            table for table in self._handler.service.engine.catalog.tables.values() if table.is_here
        ]
        figures = {table.name: _figures(table) for table in tables}
        for figure, (kind, name, about) in _OF_TABLES.items():
            family = kind(f"paramserver_{name}", about, labels=["table"])
            for table, own in figures.items():
                if figure in own:
                    family.add_metric([table], own[figure])
            yield family


def _figures(table: Table[Any]) -> dict[str, Any]:
    figures = table.stats() | (table.activity.counts if isinstance(table, Trainable) else {})
    if isinstance(table, SparseTable) and table.config.is_on_disk:
        figures |= {"hits": table.hits.in_memory, "misses": table.hits.on_disk}
    return figures


def _of_placement(catalog: Catalog) -> Iterator[Metric]:
    placement = catalog.transactions.placement
    is_resizing = placement is not None and placement.target is not None
    yield GaugeMetricFamily("paramserver_resizing", "1 while a resize is unfinished.", is_resizing)
    about = "Its share of the 65,536 slots of ids."
    yield GaugeMetricFamily("paramserver_slots", about, catalog.share.slot_count())


def _of_pair(pair: Pair) -> Iterator[Metric]:
    state = pair.describe()
    for name, about, value in [
        ("in_sync", "1 if the standby is in step.", state["in_sync"]),
        ("behind_records", "On a primary: what its standby has yet to log.", state["behind"]),
        ("term", "How often a copy has become primary.", state["term"]),
    ]:
        if value is not None:
            yield GaugeMetricFamily(f"paramserver_pair_{name}", about, value)
    if last := state["last_failover"]:
        name = "paramserver_pair_last_failover_timestamp_seconds"
        family = GaugeMetricFamily(name, "When the roles last changed.", labels=["planned"])
        family.add_metric([str(last["planned"]).lower()], last["time"])
        yield family
