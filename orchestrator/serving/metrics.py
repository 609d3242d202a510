"""The service's Prometheus metrics. No label holds anything that a client sent."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
    generate_latest,
)


class ServiceMetrics:
    """The metrics of the predictor whose hash is `model`. Any `replica` labels every sample."""

    def __init__(self, model: str, about: Mapping[str, Any], replica: str | None = None) -> None:
        self.model, self._registry = model, CollectorRegistry()
        self._labels = {"replica": replica} if replica else {}
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "multiswag", "registry": self._registry}
        origin = {key: str(about.get(key) or "") for key in ("method", "run")}
        Info("model", "The predictor that answers", **own).info({"model": model} | origin)
        self.requests = Counter("requests", "Requests to predict", ["status"], **own)
        self.seconds = Histogram("request_seconds", "Time to answer a request", **own)
        self.in_progress = Gauge("requests_in_progress", "Requests not yet answered", **own)
        sizes = [4**power for power in range(7)]
        self.batch_rows = Histogram("batch_rows", "Rows predicted together", buckets=sizes, **own)
        self.abstained = Counter("abstained_rows", "Rows marked to pass to a person", **own)
        self.refused_versions = Counter("refused_versions", "New versions that failed", **own)
        self._drifted = Gauge("drifted_measures", "Measures in which recent rows drifted", **own)
        self._distances = Gauge("drift_distance", "How far each has drifted", ["measure"], **own)

    def set_drifts(self, drifts: Iterable[Mapping[str, Any]]) -> None:
        self._distances.clear()
        self._drifted.set(0)
        for one in drifts:
            self._distances.labels(one["measure"]).set(one["distance"])
            self._drifted.inc()

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [
                one._replace(labels=one.labels | self._labels) for one in family.samples
            ]
            yield family

    def text(self) -> bytes:
        return generate_latest(self)
