"""Prometheus metrics, computed on each scrape."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from machinear.monitor.alarms.registry import AlarmRegistry
from machinear.monitor.config import PrometheusConfig
from machinear.monitor.outputs.base import Output, require_bindable
from machinear.monitor.outputs.variables import measure_cycle_time
from machinear.monitor.sensor import Sensor
from machinear.monitor.store import WEAR_MODEL
from machinear.monitor.store.writer import StoreWriter

type Sample = tuple[str, list[str], float | None]  # A metric's name, its label values, and its value if known.

_GAUGES = {
    "sensor_up": ("1 while usable audio arrives, or none is expected.", ["sensor"]),
    "sensor_info": ("1 for the sensor's area.", ["sensor", "area"]),
    "sensor_state": ("1 for the sensor's state, such as watching, unsure, off or deaf.", ["sensor", "state"]),
    "sensor_learning": ("1 while the sensor learns its model.", ["sensor"]),
    "sensor_heard_timestamp_seconds": ("When usable audio last arrived.", ["sensor"]),
    "level_dbfs": ("The level, in decibels relative to full scale.", ["sensor"]),
    "score": ("The latest row's score.", ["sensor", "model", "kind"]),
    "threshold": ("The score above which a detector's row is anomalous.", ["sensor", "model"]),
    "label": ("1 for the latest row's label.", ["sensor", "model", "label"]),
    "value": ("A regressor's latest estimate.", ["sensor", "model"]),
    "value_low": ("The lower bound of that estimate's interval.", ["sensor", "model"]),
    "value_high": ("The upper bound of that estimate's interval.", ["sensor", "model"]),
    "cycle_duration_seconds": ("The duration of the latest cycle.", ["sensor", "model"]),
    "wear_index": ("The damage index of a move, in dB.", ["sensor", "label"]),
    "input_up": ("1 while a live input has a value.", ["sensor", "input"]),
    "rpm": ("The machine's live speed.", ["sensor"]),
    "running": ("1 while the machine is meant to run.", ["sensor"]),
    "machine_state": ("1 for the machine's live state.", ["sensor", "state"]),
    "alarm": ("The number of active alarms.", ["sensor", "rule", "kind", "state"]),
    "output_up": ("1 while the output accepts messages.", ["output"]),
    "store_up": ("1 while the store can be written.", []),
}
_COUNTERS: dict[str, tuple[str, list[str]]] = {
    "rows": ("Rows since the monitor started.", ["sensor"]),
    "cycles": ("Cycles since the monitor started.", ["sensor", "model", "label"]),
    "alarms_raised": ("Alarms since the monitor started.", []),
}


class MetricsCollector(Collector):
    """Reads the state of a running monitor. A value that is unknown is omitted."""

    def __init__(
        self, sensors: Sequence[Sensor], outputs: Sequence[Output], alarms: AlarmRegistry, writer: StoreWriter
    ) -> None:
        self._sensors = sensors
        self._outputs = outputs
        self._alarms = alarms
        self._writer = writer

    def collect(self) -> Iterator[Metric]:
        families = {
            name: family_type(f"machinear_{name}", description, labels=labels)
            for family_type, definitions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, (description, labels) in definitions.items()
        }
        for name, labels, value in self._iter_samples():
            if value is not None:
                families[name].add_metric(labels, float(value))
        yield from families.values()

    @contextmanager
    def serve_http(self, config: PrometheusConfig) -> Iterator[None]:
        """Serve ``/metrics`` on a background thread."""
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        require_bindable(config, "prometheus")
        server, _ = start_http_server(config.port, config.host, registry)
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def _iter_samples(self) -> Iterator[Sample]:
        for sensor in self._sensors:
            yield from _iter_sensor_samples(sensor)
        alarm_counts: Counter[tuple[str, ...]] = Counter()
        for alarm in self._alarms.list_active():
            state = "acknowledged" if alarm["acknowledged"] else "new"
            if alarm["shelved_until"]:
                state = "shelved"
            alarm_counts[alarm["sensor"], alarm["rule"], alarm["kind"], state] += 1
        for labels, count in alarm_counts.items():
            yield "alarm", list(labels), count
        yield "alarms_raised", [], self._alarms.raised_count
        for output in self._outputs:
            yield "output_up", [output.name], not output.problem
        yield "store_up", [], not self._writer.write_error


def _iter_sensor_samples(sensor: Sensor) -> Iterator[Sample]:
    status = sensor.get_status()
    name = sensor.name
    kinds = {model["name"]: model["kind"] for model in status["models"]}
    yield "sensor_up", [name], status["state"] not in ("starting", "deaf", "finished")
    yield "sensor_info", [name, status.get("area") or ""], 1
    yield "sensor_state", [name, status["state"]], 1
    yield "sensor_learning", [name], status["state"] == "learning"
    yield "sensor_heard_timestamp_seconds", [name], status["heard"]
    yield "level_dbfs", [name], status["level_db"]
    yield "rows", [name], sensor.pipeline.row_count
    for (model, label), count in sensor.pipeline.cycle_counts.copy().items():
        yield "cycles", [name, model, label], count
    for row in sensor.pipeline.latest_rows.values():
        model = row["model"]
        if model == WEAR_MODEL:
            yield "wear_index", [name, row["label"]], row["score"]
        elif status["state"] not in ("deaf", "off"):  # An old score would make the machine look healthy.
            yield "score", [name, model, kinds.get(model, "")], row.get("score")
            yield "threshold", [name, model], row.get("threshold")
            if kinds.get(model) == "regressor":
                yield "value", [name, model], row.get("value")
                yield "value_low", [name, model], row.get("low")
                yield "value_high", [name, model], row.get("high")
            else:
                yield "label", [name, model, row["label"]], 1
            if kinds.get(model) == "cycle":
                yield "cycle_duration_seconds", [name, model], measure_cycle_time(row)
    for key, value in status["context"].items():
        yield "input_up", [name, key], value is not None
        if key != "state":
            yield key, [name], value
        elif value is not None:
            yield "machine_state", [name, value], 1
