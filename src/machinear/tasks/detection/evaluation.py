"""A detector's evaluation: by piece, by alarm and by unit."""

import itertools
import math
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from machinear.alarms.records import Policy
from machinear.alarms.replay import FalseAlarms, count_false_alarms, measure_alarm_delays
from machinear.core import UNKNOWN, Row, format_count
from machinear.io.clips import Clip
from machinear.tasks.base import Scores, Table, format_percent
from machinear.tasks.detection.base import ANOMALOUS, NORMAL
from machinear.tasks.detection.units import compute_unit_score, find_inconclusive_row

PARTIAL_AUC_RATE = 0.1  # DCASE's limit of the false-alarm rate.
_MAX_THRESHOLD_COUNT = 10
_SUFFICIENT_FAULT_COUNT = 30  # Recordings. With fewer, the interval of the fraction caught is wide.
_REPLAYED_FAULTS = {"lasting": "a lasting fault", "now_and_then": "a fault for 4 s in every 20"}


def compute_auc(rows: list[Row], max_false_alarm_rate: float | None = None) -> float | None:
    """Return the area under the ROC curve, or None unless `rows` has both truths. A partial area is standardised."""
    from sklearn.metrics import roc_auc_score

    is_faulty = [row["truth"] == ANOMALOUS for row in rows]
    if len(set(is_faulty)) < 2:
        return None
    return float(roc_auc_score(is_faulty, [row["score"] for row in rows], max_fpr=max_false_alarm_rate))


@dataclass(frozen=True, eq=False, repr=False)
class DetectionScores(Scores):
    """Predictions for rows whose `truth` is ``normal`` or ``anomalous``. `dcase` has an entry for each section."""

    kind = "detector"
    dcase: list[dict[str, Any]] = field(default_factory=list)
    threshold: float = 1.0

    def _select_rows(self, truth: str) -> list[Row]:
        return [row for row in self.rows if row["truth"] == truth]

    @cached_property
    def _faulty_recording_count(self) -> int:
        return len({row["path"] or index for index, row in enumerate(self._select_rows(ANOMALOUS))})

    @cached_property
    def _policy(self) -> Policy:
        row_s = statistics.median(row["end"] - row["start"] for row in self.rows)
        return Policy.for_rows(row_s, threshold=self.threshold)

    @cached_property
    def _false_alarms(self) -> FalseAlarms | None:
        """The alarms that the monitor's rules raise on the normal rows, played end to end."""
        healthy = self._select_rows(NORMAL)
        return count_false_alarms(healthy, self._policy) if healthy else None

    def _measure_alarms(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        if self._false_alarms:
            figures = {
                "count": self._false_alarms.count,
                "heard_s": self._false_alarms.duration_s,
                "per_week": self._false_alarms.per_week,
                "at_most_per_week": self._false_alarms.upper_bound_per_week,
            }
        faulty = self._select_rows(ANOMALOUS)
        healthy = self._select_rows(NORMAL)
        if not faulty:
            return figures
        backgrounds: dict[str, list[Row]] = {"lasting": [], "now_and_then": healthy} if healthy else {"lasting": []}
        for name, background in backgrounds.items():
            delays_s = measure_alarm_delays(faulty, self._policy, background)
            raised_s = [delay_s for delay_s in delays_s if delay_s is not None]
            figures[name] = {
                "seconds": statistics.median(raised_s) if raised_s else None,
                "missed": 1 - len(raised_s) / len(delays_s),
            }
        return figures

    def _measure_units(self) -> list[dict[str, Any]]:
        """Return escapes and false rejects, with each recording as a unit, at the threshold and at others."""
        scores: dict[str, list[float]] = {NORMAL: [], ANOMALOUS: []}
        for (_, truth), group in itertools.groupby(self.rows, lambda row: (row["path"], row["truth"])):
            rows = list(group)
            scored = [row for row in rows if row["label"] != UNKNOWN]
            scores[truth].append(math.inf if find_inconclusive_row(rows) else compute_unit_score(scored))
        good = np.array(scores[NORMAL])
        bad = np.sort(scores[ANOMALOUS])
        if not len(bad) or len(good) < 2:
            return []
        # Each other threshold lies just under a bad unit's score: the highest that lets only so many escape.
        ranks = np.unique(np.linspace(0, len(bad) - 1, _MAX_THRESHOLD_COUNT).round().astype(int))
        limits = [bad[rank] for rank in ranks if rank == 0 or (good > bad[rank - 1] - 0.01).any()]
        thresholds = {float(np.floor(limit * 100 - 1e-6) / 100) for limit in limits if 0.01 < limit < math.inf}
        entries = []
        for threshold in sorted({self.threshold, *thresholds}):
            escape_count = int(np.sum(bad <= threshold))
            reject_count = int(np.sum(good > threshold))
            entries.append(
                {
                    "threshold": threshold,
                    "escapes": escape_count,
                    "bad_units": len(bad),
                    "false_rejects": reject_count,
                    "good_units": len(good),
                    "escape_interval": compute_binomial_interval(escape_count, len(bad)),
                    "reject_interval": compute_binomial_interval(reject_count, len(good)),
                }
            )
        return entries

    @cached_property
    def figures(self) -> dict[str, Any]:
        flags = {truth: [row["label"] != NORMAL for row in self._select_rows(truth)] for truth in (NORMAL, ANOMALOUS)}
        figures: dict[str, Any] = {
            "normal_clips": len(flags[NORMAL]),
            "anomalous_clips": len(flags[ANOMALOUS]),
            "auc": compute_auc(self.rows),
            "partial_auc": compute_auc(self.rows, PARTIAL_AUC_RATE),
            "caught": float(np.mean(flags[ANOMALOUS])) if flags[ANOMALOUS] else None,
            "false_alarms": float(np.mean(flags[NORMAL])) if flags[NORMAL] else None,
            "caught_interval": None,
            "false_alarms_interval": None,
            "threshold": self.threshold,
            "alarms": self._measure_alarms(),
            "units": self._measure_units(),
        }
        # The pieces of one recording hold one fault, so the sample size is the number of recordings.
        for key, total in (("caught", self._faulty_recording_count), ("false_alarms", len(flags[NORMAL]))):
            if total:
                figures[f"{key}_interval"] = compute_binomial_interval(figures[key] * total, total)
        if self.dcase:
            areas = [area for entry in self.dcase for key, area in entry.items() if "auc" in key and area is not None]
            figures |= {"dcase_score": statistics.harmonic_mean(areas), "dcase": self.dcase}
        return figures

    @property
    def headline(self) -> dict[str, str]:
        figures = self.figures
        headline = {}
        for key, name in (("caught", "Faults caught"), ("false_alarms", "False alarms")):
            if figures[f"{key}_interval"]:
                low, high = figures[f"{key}_interval"]
                headline[name] = f"{format_percent(figures[key])} ({100 * low:.0f}-{high:.0%})"
        areas = {"auc": "AUC", "partial_auc": "Partial AUC", "dcase_score": "DCASE score"}
        return headline | {
            name: _format_auc(figures[key]) for key, name in areas.items() if figures.get(key) is not None
        }

    @property
    def tables(self) -> list[Table]:
        alarm_lines = [["healthy", str(self._false_alarms)]] if self._false_alarms else []
        for key, name in _REPLAYED_FAULTS.items():
            if key in self.figures["alarms"]:
                alarm_lines.append([name, _format_delay(**self.figures["alarms"][key])])
        unit_lines = [
            [
                f"{unit['threshold']:g} (in use)" if unit["threshold"] == self.threshold else f"{unit['threshold']:g}",
                _format_fraction(unit["escapes"], unit["bad_units"], unit["escape_interval"]),
                _format_fraction(unit["false_rejects"], unit["good_units"], unit["reject_interval"]),
            ]
            for unit in self.figures["units"]
        ]
        keys = list(dict.fromkeys(key for entry in self.dcase for key in entry))
        section_lines = [
            [_format_auc(entry.get(key)) if "auc" in key else entry[key] for key in keys] for entry in self.dcase
        ]
        tables = [
            Table(["sound", "result"], alarm_lines, "Replayed through the monitor's alarm rules"),
            Table(
                ["threshold", "escapes", "false rejects"], unit_lines, "Each recording as a unit, with 95% intervals"
            ),
            Table([key.replace("auc", "AUC").replace("_", " ") for key in keys], section_lines, "By section"),
        ]
        return [table for table in tables if table.lines]

    def get_warnings(self) -> list[str]:
        count = self._faulty_recording_count
        if not count:
            return ["No recording of a fault was given, so this shows nothing about which faults it would catch."]
        if count >= _SUFFICIENT_FAULT_COUNT:
            return []
        return [
            f"The faults come from only {format_count(count, 'recording')}. Of others like them it may catch as few as "
            f"{self.figures['caught_interval'][0]:.0%} (the brackets hold 95% intervals), and other kinds of fault are "
            "untested."
        ]


def add_truth(clip: Clip, is_faulty: bool) -> Clip:
    """Return `clip` as a table row, so that its predictions carry their `truth`."""
    context = {key: value for key, value in (clip.row or {}).items() if key in ("rpm", "state", "time")}
    return replace(clip, row=context | {"label": ANOMALOUS if is_faulty else NORMAL})


def compute_binomial_interval(count: float, total: int) -> list[float]:
    """Return the exact 95% interval of the fraction `count` / `total` (Clopper and Pearson, 1934)."""
    from scipy.special import betaincinv

    low = betaincinv(count, total - count + 1, 0.025) if count else 0.0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1.0
    return [float(low), float(high)]


def _format_auc(area: float | None) -> str:
    return "-" if area is None else f"{area:.3f}"


def _format_delay(seconds: float | None, missed: float) -> str:
    if seconds is None:
        return "no alarm"
    text = f"an alarm after {seconds:.0f} s"
    return f"{text}, but never from {missed:.0%} of the starts tried" if missed else text


def _format_fraction(count: int, total: int, interval: list[float]) -> str:
    return f"{count} of {total} ({interval[0]:.0%} to {interval[1]:.0%})"
