"""The current values of one sensor, each with a timestamp and a quality, for SCADA systems."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from machinear.core import Row
from machinear.monitor.inference.rules import LEARNED
from machinear.monitor.store import WEAR_MODEL

_GOOD = "Good"
_WAITING = "BadWaitingForInitialData"
_QUALITY_OF_STATE = {"deaf": "BadSensorFailure", "off": "BadOutOfService", "stopped": "BadShutdown"}

type Columns = dict[str, tuple[str, type]]  # The row's key and the value's type, by the variable's name.
_MODEL_COLUMNS: Columns = {"Label": ("label", str), "Score": ("score", float), "Change": ("change", str)}
_WEAR_COLUMNS: Columns = {"Index": ("score", float), "Status": ("status", str), "Change": ("change", str)}
_COLUMNS_OF_KIND: dict[str, Columns] = {
    "cycle": {"CycleTime": ("duration_s", float)},
    "regressor": {"Value": ("value", float), "Low": ("low", float), "High": ("high", float)},
}


class Variable(NamedTuple):
    """`quality` is the name of an OPC UA status code, and `time` is the Unix time of the audio."""

    path: tuple[str, ...]
    type: type
    value: Any
    time: float
    quality: str = _GOOD


@dataclass(eq=False)
class SensorState:
    """The latest status, rows and active alarms of a sensor, or the alarms of the monitor itself."""

    status: Row = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)
    wear: dict[str, Row] = field(default_factory=dict)
    alarms: dict[str, Row] = field(default_factory=dict)
    cycle_counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    status_time: float = field(default_factory=time.time)
    alarms_time: float = field(default_factory=time.time)

    def set_status(self, status: Row) -> None:
        """Store the status. Rows are dropped while nothing is analysed, so that they do not appear current later."""
        self.status = status
        self.status_time = time.time()
        if status["state"] in _QUALITY_OF_STATE:
            self.rows.clear()

    def set_row(self, row: Row) -> None:
        """Store a row, unless it comes from a recording that is older than the stored one."""
        latest, key = (self.wear, row["label"]) if row["model"] == WEAR_MODEL else (self.rows, row["model"])
        duration_s = measure_cycle_time(row)
        if duration_s is not None:
            self.cycle_counts[row["model"]][row["label"]] += 1
        if row.get("path") and key in latest and row["time"] < latest[key]["time"] <= time.time():
            return
        latest[key] = row | {"duration_s": duration_s}

    def get_measurements(self) -> dict[str, Row]:
        """Return the counts and latest values of each cycle model and regressor, by the model's name."""
        measurements = {}
        for model in self.status.get("models", ()):
            if model["kind"] in _COLUMNS_OF_KIND:
                row = self.rows.get(model["name"], {})
                values = {key: row.get(key) for key, _ in _COLUMNS_OF_KIND[model["kind"]].values()}
                if model["kind"] == "cycle":
                    values["count"], values["anomalous_count"] = self._count_cycles(model["name"])
                measurements[model["name"]] = values
        return measurements

    def iter_variables(self) -> Iterator[Variable]:
        """Yield every variable of the sensor."""
        messages = [alarm["message"] for alarm in self.alarms.values()]
        yield Variable(("AlarmActive",), bool, bool(messages), self.alarms_time)
        yield Variable(("AlarmCount",), int, len(messages), self.alarms_time)
        yield Variable(("Alarms",), list, messages, self.alarms_time)
        if not self.status:
            return
        yield Variable(("State",), str, self.status["state"], self.status_time)
        yield Variable(("Detail",), str, self.status["detail"], self.status_time)
        yield Variable(("Area",), str, self.status.get("area") or "", self.status_time)
        # Clients browse once, so the variables of a model that is still being learned exist from the start.
        for model in self.status["models"] or [{"name": LEARNED, "kind": "detector", "threshold": None}]:
            if model["kind"] != WEAR_MODEL:
                yield from self._iter_model_variables(model)
        for label, row in self.wear.items():
            yield from self._iter_columns(("Wear", label), row, _WEAR_COLUMNS)

    def _iter_model_variables(self, model: Row) -> Iterator[Variable]:
        path = ("Models", model["name"])
        row = self.rows.get(model["name"])
        yield from self._iter_columns(path, row, _MODEL_COLUMNS | _COLUMNS_OF_KIND.get(model["kind"], {}))
        if model["kind"] == "detector":
            threshold = (row or model)["threshold"]
            quality = _WAITING if threshold is None else _GOOD
            yield Variable((*path, "Threshold"), float, threshold, self.status_time, quality)
        if model["kind"] == "cycle":
            for name, count in zip(("CycleCount", "AnomalousCount"), self._count_cycles(model["name"])):
                yield Variable((*path, name), int, count, row["time"] if row else self.status_time)

    def _iter_columns(self, path: tuple[str, ...], row: Row | None, columns: Columns) -> Iterator[Variable]:
        bad_quality = _QUALITY_OF_STATE.get(self.status["state"])
        for name, (key, value_type) in columns.items():
            if bad_quality or not row:
                yield Variable((*path, name), value_type, None, self.status_time, bad_quality or _WAITING)
            elif row.get(key) is None and value_type is float:
                yield Variable((*path, name), value_type, None, row["time"], "BadNoData")
            else:
                yield Variable((*path, name), value_type, value_type(row.get(key) or value_type()), row["time"])

    def _count_cycles(self, model: str) -> tuple[int, int]:
        return self.cycle_counts[model].total(), self.cycle_counts[model]["anomalous"]


def measure_cycle_time(row: Row) -> float | None:
    """Return the duration in seconds of a cycle model's row, or None if the row is not a cycle."""
    return round(row["end"] - row["start"], 6) if row.get("program") is not None else None
