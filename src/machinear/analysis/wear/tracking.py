"""Tracking one series of sounds against its own baseline, one row at a time."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from machinear.analysis.bearing.defects import PART_NAMES
from machinear.analysis.wear.baseline import (
    ALARM,
    KNOCK_EDGES_HZ,
    OK,
    RECENT_ROWS,
    WATCH,
    Baseline,
    Measurement,
    WearResult,
    compute_band_edges_hz,
    compute_median,
    remove_gain,
)
from machinear.analysis.wear.evidence import BandCusum, Cusum, IndexHistory, LevelTracker, compute_damage_index
from machinear.analysis.wear.gain import (
    MIN_STEP_DB,
    GainStep,
    find_flat_step,
    find_uncertain_step,
    is_gain_restored,
    measure_swing_db,
)
from machinear.analysis.wear.speeds import SpeedMap
from machinear.core import UNKNOWN, Array
from machinear.dsp.spectra import power_to_db

_SLOW_ROWS = 20  # The time constant of the slow average, which shows a faint rise.
_INDEX_ROWS = 3  # The damage index is their median, which ignores one noisy row.
_SWING_ROWS = 100  # How long the machine's own changes of shape are remembered.
_RISE_DB = 3.0  # A doubling of power, in most bands or in one.
_CONTROLLED_RISE_DB = 2.0  # The same for one band, where the background shows that the rise is the machine's.
_FAINT_RISE_DB = 1.25  # The least rise of one band that many moves can establish.
_LEVEL_RISE_DB = 5.5  # With the evidence that it takes, a lasting 6 dB alarms within a few rows.
_KNOCKING_RISE_DB = 6.0  # The rise of a band that also knocks.
_KNOCK_RISE_DB = 1.5  # The rise of mean over median power that counts as knocking.
_LINE_RISE_DB = 5.0  # The rise of a bearing defect's lines.
_QUIETER_DB = 10.0  # A larger fall suggests a stopped machine or a moved microphone.
_DURATION_CHANGE = 0.1  # In the logarithm of a move's duration: about 10%.
_UNCONFIRMED_INDEX_DB = {1: 5.0, 2: 2.0}  # By count of last rows: the index at which a series may not end as `OK`.
_MAX_INCREMENTS = {  # For each kind of evidence, in its own unit: a smaller value needs a longer run of rows.
    "broad": 4.0,
    "level": 4.0,
    "knocks": 1.5,
    "line": 1.5,
    "local": 1.0,
    "quieter": 1.5,
    "duration": 1.0,
}
_WEAR_EVIDENCE = ("broad", "level", "knocks", "line", "faint")


def create_evidence() -> dict[str, Cusum]:
    """Return an empty sum for each kind of change."""
    return {name: Cusum(max_increment) for name, max_increment in _MAX_INCREMENTS.items()}


@dataclass(eq=False)
class WearTracker:
    """Learns a baseline from its first `baseline_rows` rows, then assesses each row from the past alone.

    Attributes:
        rows: Each `Measurement.vector` of the baseline while it is learned. Then the last few, as they would be at
            the baseline's speed and gain.
        recent: Their shift from the baseline over the last five rows.
        slow: Their shift over about twenty rows.
        gain_db: By how much the microphone's gain has changed in each band.
        gain_since: When it changed.
        is_gain_certain: False if the machine's own changes hid whether the step was flat.
        swings_db: How much the spectrum's shape changed by itself, at each of the last rows not in alarm.
        since: When the wear that is in alarm began.
        score: The latest damage index.
    """

    stored_names: ClassVar = {"is_gain_certain": "gain_sure"}
    baseline_rows: int
    rate_hz: int = 0
    rows: list[Array] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    rpms: list[float | None] = field(default_factory=list)
    baseline: Baseline | None = None
    speeds: SpeedMap | None = None
    recent: Array = field(default_factory=lambda: np.empty(0))
    slow: Array = field(default_factory=lambda: np.empty(0))
    broad_limit_db: float = _RISE_DB
    level_limit_db: float = _LEVEL_RISE_DB
    gain_db: Array | None = None
    gain_since: float | None = None
    since: float | None = None
    score: float = 0.0
    evidence: dict[str, Cusum] = field(default_factory=create_evidence)
    faint: BandCusum = field(default_factory=BandCusum)
    knocks: LevelTracker = field(default_factory=LevelTracker)
    lines: LevelTracker = field(default_factory=LevelTracker)
    history: IndexHistory = field(default_factory=IndexHistory)
    is_gain_certain: bool = True
    swings_db: list[float] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        """Whether the baseline is complete."""
        return self.baseline is not None

    @property
    def fitted_baseline(self) -> Baseline:
        assert self.baseline is not None
        return self.baseline

    def add_baseline_row(
        self, measurement: Measurement, time: float, rpm: float | None = None, is_timed: bool = False
    ) -> list[WearResult]:
        """Add a row to the baseline. Return nothing until that is complete, and then a result for each of its rows."""
        self.rate_hz = measurement.rate_hz
        self.rows.append(measurement.vector)
        self.times.append(time)
        self.rpms.append(rpm)
        self._record_impacts(measurement)
        return self._fit_baseline(is_timed) if len(self.rows) >= self.baseline_rows else []

    def assess_row(
        self,
        measurement: Measurement,
        time: float,
        rpm: float | None = None,
        background_db: Array | None = None,
        is_timed: bool = False,
        detects_gain: bool = True,
    ) -> WearResult:
        """Return the result of the next row after the baseline.

        Args:
            measurement: The row.
            time: When it starts, in seconds.
            rpm: The machine's speed, if it is known.
            background_db: How far each band has risen for reasons other than this machine, if that is known. Only
                then can a rise in a few bands be told from running-in or a new neighbour, and raise an alarm.
            is_timed: Whether the row's duration is that of a move.
            detects_gain: Whether this series must recognise a step of gain by itself, as nothing else shows one.
        """
        reason = self.speeds and self.speeds.describe_uncovered_speed(rpm)
        if reason:
            return WearResult(None, UNKNOWN, reason)
        shift, expected_db = self.compute_shift(measurement.vector - np.r_[self._get_gain_db(), 0], rpm)
        self._record_impacts(measurement)
        shifts_db, gain_step = self._append_row(self.fitted_baseline.centre + shift, time, detects_gain)
        has_control = background_db is not None
        background_db = np.zeros(len(expected_db)) if background_db is None else background_db
        self._update_score(shifts_db, background_db, expected_db, is_timed, has_control)

        # Stray noise only adds sound, so a rise must show in this row as well as in most of the last few.
        current_db = np.array([self.recent[:-1], shifts_db[-1]])
        net_db = current_db - np.maximum(background_db, 0)
        peaks_db = np.minimum(current_db, remove_gain(current_db) - np.maximum(remove_gain(background_db), 0))
        min_rise_db = _CONTROLLED_RISE_DB if has_control else _RISE_DB
        band_excesses_db = peaks_db.min(axis=0) - np.maximum(min_rise_db, 3 * self.fitted_baseline.shape_scatter)
        for name, excess in self._compute_excesses(net_db, band_excesses_db, expected_db, rpm, is_timed).items():
            self.evidence[name].add_excess(float(excess), self.times[-3:][0])
        onsets = {name: cusum.since or 0.0 for name, cusum in self.evidence.items() if cusum.is_triggered}
        if has_control:
            if compute_median(net_db[1]) < self.broad_limit_db:  # Otherwise a bang covers the move.
                self._add_faint_evidence(shifts_db[-1], background_db, time)
            if self.faint.is_triggered:
                onsets["faint"] = self.faint.onset_time

        wear_onsets = [onsets[name] for name in onsets if name in _WEAR_EVIDENCE or (name == "local" and has_control)]
        if not wear_onsets:
            self.since = None
        elif self.since is None:
            self.since = min(*wear_onsets, self.history.find_onset(self.score) or time)
        changes = self._describe_changes(net_db[0], band_excesses_db, onsets)
        if gain_step:
            size_db, onsets["gain"] = gain_step
            changes.append(_describe_gain_step(size_db, self.is_gain_certain))
        status = ALARM if wear_onsets else WATCH if onsets else OK
        since = min(onsets.values(), default=None) if self.since is None else self.since
        return WearResult(self.score, status, ", ".join(changes), since)

    def compute_shift(self, vector: Array, rpm: float | None) -> tuple[Array, Array]:
        """Return how far a `Measurement.vector` lies from what is healthy at `rpm`, and the expected band levels."""
        if self.speeds:
            return self.speeds.compute_shift(vector, rpm, self.rate_hz)
        return vector - self.fitted_baseline.centre, self.fitted_baseline.centre[:-1]

    def has_unconfirmed_rise(self, is_timed: bool) -> bool:
        """Return whether the last rows have leapt above the earlier ones, too recently for the evidence to be summed.

        It reads the rows before any unconfirmed step of gain is removed, since a sudden failure can look like one.
        """
        baseline = self.fitted_baseline
        shifts_db = (np.array(self.rows) - baseline.centre)[:, :-1] - baseline.run_in_db
        healthy_db = baseline.centre[:-1] + baseline.run_in_db
        # A series whose index has often been high, without an alarm, has to pass that level.
        typical_db = float(np.quantile(self.history.scores, 0.75))
        for row_count, min_index_db in _UNCONFIRMED_INDEX_DB.items():
            # Where bangs are common, it takes one more row to be worth a look.
            rows_db = shifts_db[-row_count - self._has_frequent_bangs(is_timed) :]
            index_db = min(compute_damage_index(row_db[None], healthy_db, baseline.scatter[:-1]) for row_db in rows_db)
            if index_db >= min_index_db + typical_db:
                return True
        return self.score >= min(_UNCONFIRMED_INDEX_DB[1], _UNCONFIRMED_INDEX_DB[2] + typical_db)

    def _get_gain_db(self) -> Array:
        return np.zeros(len(self.fitted_baseline.shape_scatter)) if self.gain_db is None else self.gain_db

    def _has_frequent_bangs(self, is_timed: bool) -> bool:
        return is_timed or self.evidence["broad"].max_increment < 2

    def _record_impacts(self, measurement: Measurement) -> None:
        lines_db = np.array([measurement.lines_db.get(part, 0.0) for part in PART_NAMES if measurement.lines_db])
        for tracker, values in (self.knocks, measurement.knocks_db), (self.lines, lines_db):
            tracker.add_row(values)
            if self.is_ready and len(tracker.rows) >= self.baseline_rows:  # The baseline's own rows lacked them.
                tracker.fit_baseline()

    def _append_row(self, vector: Array, time: float, detects_gain: bool) -> tuple[Array, tuple[float, float] | None]:
        """Return the last rows' shifts in each band without any step of gain, and that step's size and time."""
        baseline = self.fitted_baseline
        self.rows = [*self.rows, vector][-2 * RECENT_ROWS :]
        self.times = [*self.times, time][-2 * RECENT_ROWS :]
        shifts = np.array(self.rows) - baseline.centre
        shifts_db = shifts[:, :-1]
        gain_db = self._get_gain_db()
        gain_since = self.gain_since
        min_gain_db = MIN_STEP_DB / 2 + baseline.jitter_db
        if len(shifts) == 2 * RECENT_ROWS and self.since is None:
            self.swings_db = [*self.swings_db, round(measure_swing_db(shifts_db), 2)][-_SWING_ROWS:]
        flat_step = find_flat_step(shifts_db, baseline, self.rate_hz) if detects_gain else None
        step = flat_step or (self._find_uncertain_step(shifts_db) if detects_gain else None)
        if step and self._is_step_of_gain(step, shifts_db[-1]):
            shifts_db[-step.row_count :] -= step.size_db
            if step.row_count >= RECENT_ROWS - 1:
                gain_db = gain_db + step.size_db
                gain_since = self.times[-step.row_count]
                self.is_gain_certain = flat_step is not None
            if step.row_count == RECENT_ROWS:
                self.rows = list(shifts + baseline.centre)
                self.gain_db = gain_db if abs(compute_median(gain_db)) >= min_gain_db else None
                self.gain_since = gain_since
        elif (
            not step
            and self.gain_db is not None
            and is_gain_restored(compute_median(shifts_db[-RECENT_ROWS:]), gain_db, baseline)
        ):
            shifts_db += gain_db
            self.rows = list(shifts + baseline.centre)
            self.gain_db = None
            gain_db = self._get_gain_db()
        self.recent = np.sort(shifts[-RECENT_ROWS:], axis=0)[min(len(shifts), RECENT_ROWS) // 2]
        self.slow = self.slow + (self.recent - self.slow) / _SLOW_ROWS
        size_db = float(compute_median(gain_db))
        return shifts_db, (size_db, gain_since) if abs(size_db) >= min_gain_db and gain_since is not None else None

    def _is_step_of_gain(self, step: GainStep, last_shift_db: Array) -> bool:
        gain_db = self._get_gain_db()
        size_db = compute_median(step.size_db)
        if compute_median(gain_db) * size_db < 0:  # It undoes an earlier step.
            return True
        # A step back to the baseline is a repair, or the end of a noise. A part that is in alarm gets louder by leaps.
        raw_db = float(compute_median(last_shift_db + gain_db))
        return bool(abs(raw_db) > abs(raw_db - size_db) and (self.since is None or size_db < 0))

    def _find_uncertain_step(self, shifts_db: Array) -> GainStep | None:
        """An uncertain fall only undoes a rise. Taken for gain, a quiet spell would make the usual sound an alarm."""
        step = find_uncertain_step(shifts_db, self.fitted_baseline, self.rate_hz, self.swings_db)
        # No change of gain makes a machine knock.
        if not step or self.knocks.compute_excesses(_KNOCK_RISE_DB).max(initial=0) > 0:
            return None
        size_db = np.maximum(step.size_db, -np.maximum(self._get_gain_db(), 0))
        return GainStep(step.row_count, size_db) if size_db.any() else None

    def _update_score(
        self, shifts_db: Array, background_db: Array, expected_db: Array, is_timed: bool, has_control: bool
    ) -> None:
        baseline = self.fitted_baseline
        if self._has_frequent_bangs(is_timed):
            # Most of three rows may hold a bang by chance, but seldom four of five, so take the second lowest.
            rows_db = np.sort(shifts_db[-RECENT_ROWS:], axis=0)[:2][-1:]
        else:
            rows_db = shifts_db[-_INDEX_ROWS:]
        rises_db = rows_db - baseline.run_in_db - np.maximum(background_db, 0)
        score = compute_damage_index(rises_db, expected_db + baseline.run_in_db, baseline.scatter[:-1])
        if has_control:
            # A quiet move may be audible in a band or two, whose rise the mean over all bands would hide.
            shape_db = remove_gain(self.slow[:-1]) - np.maximum(self._denoise_shape(background_db), 0)
            noise_db = baseline.shape_scatter * (0.5 + 3 / np.sqrt(self.baseline_rows))
            lasting_db = np.minimum(self.slow[:-1], shape_db) - noise_db
            score = max(score, float(np.minimum(lasting_db, remove_gain(self.recent[:-1])).max()))
        self.score = round(score, 2)
        self.history.add_score(self.times[-2:][0], self.score)

    def _denoise_shape(self, background_db: Array) -> Array:
        """Return the change in the shape of the background, less what a few rows of it show by chance."""
        shape_db = remove_gain(background_db)
        return shape_db - np.clip(shape_db, -self.fitted_baseline.shape_scatter, self.fitted_baseline.shape_scatter)

    def _compute_excesses(
        self, net_db: Array, band_excesses_db: Array, expected_db: Array, rpm: float | None, is_timed: bool
    ) -> dict[str, float]:
        """Return by how much each kind of change passes its limit. `net_db` has the recent rows, then the last."""
        hysteresis_db = 2 if self.evidence["level"].is_triggered else 0
        level_excesses = 3 * (_compute_level_rise_db(net_db, expected_db) - self.level_limit_db + hysteresis_db)
        duration_limit = max(_DURATION_CHANGE, 2.5 * self.fitted_baseline.scatter[-1])
        duration_change = abs(self.recent[-1]) / duration_limit if is_timed else 0.0
        local_db = self.speeds.remove_resonances(band_excesses_db, rpm, self.rate_hz) if self.speeds else None
        return {
            "broad": compute_median(net_db.T).min() - self.broad_limit_db,
            "level": min(level_excesses[0], max(level_excesses[1], -0.5)),
            "knocks": self._compute_knock_excess(np.minimum(band_excesses_db, net_db.min(axis=0) - _KNOCKING_RISE_DB)),
            "line": self.lines.compute_excesses(_LINE_RISE_DB).max(initial=-_LINE_RISE_DB),
            "local": (band_excesses_db if local_db is None else local_db).max(),
            "quieter": -compute_median(self.recent[:-1]) - _QUIETER_DB,
            "duration": 10 * (duration_change - 1),
        }

    def _compute_knock_excess(self, band_excesses_db: Array) -> float:
        """Return by how much a band has both risen and begun to knock, as it does when a bearing or a gear is hit."""
        knock_excesses = self.knocks.compute_excesses(_KNOCK_RISE_DB)
        edges_hz = compute_band_edges_hz(self.rate_hz)[: len(band_excesses_db)]
        knock_bands = np.searchsorted(KNOCK_EDGES_HZ, edges_hz, "right") - 1
        is_covered = (knock_bands >= 0) & (knock_bands < len(knock_excesses))
        excesses = np.minimum(band_excesses_db[is_covered], 2 * knock_excesses[knock_bands[is_covered]])
        return float(excesses.max(initial=-_KNOCK_RISE_DB))

    def _add_faint_evidence(self, shift_db: Array, background_db: Array, time: float) -> None:
        scatter = self.fitted_baseline.shape_scatter
        jitter_db = self.fitted_baseline.jitter_db
        # A band that scatters widely does so because moves differ, and then another mix of them would shift it.
        chance_db = 3.75 * scatter / np.sqrt(self.baseline_rows)
        min_rise_db = max(_FAINT_RISE_DB, 6 / np.sqrt(self.baseline_rows))  # A few rows also misjudge the scatter.
        allowance_db = np.maximum(min_rise_db, scatter * np.clip(2 * scatter - 1.3, 0.5, 3) + chance_db)
        shape_db = remove_gain(shift_db)
        background_shape_db = self._denoise_shape(background_db)
        rises_db = np.minimum(shape_db - np.maximum(background_shape_db, 0), shift_db + jitter_db)
        falls_db = -np.maximum(shape_db - np.minimum(background_shape_db, 0), shift_db - jitter_db)
        fall_allowance_db = np.minimum(allowance_db, _FAINT_RISE_DB + chance_db)
        self.faint.add_excesses((rises_db - allowance_db) / scatter, (falls_db - fall_allowance_db) / scatter, time)

    def _fit_baseline(self, is_timed: bool) -> list[WearResult]:
        """Fit the baseline and its limits to the collected rows, and return a result for each of them."""
        vectors = np.array(self.rows)
        times = self.times
        rpms = np.array(self.rpms, float)
        self.rows = []
        self.times = []
        self.rpms = []
        is_used = np.ones(len(vectors), bool)
        if (rpms > 0).mean() > 0.5:
            is_used = rpms > 0
            self.speeds, shifts = SpeedMap.fit(vectors[is_used], rpms[is_used], self.rate_hz)
            vectors = compute_median(vectors[is_used]) + shifts
            times = np.array(times)[is_used].tolist()
        self.baseline = Baseline.fit(vectors, is_timed)
        self.slow = np.zeros(vectors.shape[1])
        self.knocks.fit_baseline()
        self.lines.fit_baseline()

        centre_db = self.baseline.centre[:-1]
        shifts_db = (vectors - self.baseline.centre)[:, :-1]
        half = len(vectors) // 2
        scores = []
        recent_shifts_db = []
        for index, (vector, time) in enumerate(zip(vectors, times)):
            last_shifts_db, _ = self._append_row(vector, time, detects_gain=False)
            # The first half is healthy even where it is louder, so it is compared with the rows around it too.
            local_db = np.zeros(len(centre_db))
            if index < half:
                local_db = compute_median(shifts_db[max(0, index - RECENT_ROWS) : index + RECENT_ROWS])
                local_db -= self.baseline.run_in_db
            self._update_score(last_shifts_db, local_db, centre_db, is_timed, has_control=False)
            scores.append(self.score if index >= RECENT_ROWS - 1 else 0.0)
            recent_shifts_db.append(self.recent[:-1])

        # The first half may be running in, which says nothing of how much a healthy machine drifts.
        rises_db = compute_median(np.array(recent_shifts_db).T)
        level_rises_db = _compute_level_rise_db(np.array(recent_shifts_db[half:]), centre_db)
        self.broad_limit_db = max(_RISE_DB, _estimate_drift_db(rises_db[half:]))
        self.level_limit_db = max(_LEVEL_RISE_DB, _estimate_drift_db(level_rises_db))
        self.evidence["broad"].calibrate_run_length(compute_median(shifts_db[half:].T) > self.broad_limit_db)
        is_loud = _compute_level_rise_db(shifts_db[half:], centre_db) > self.level_limit_db
        self.evidence["level"].calibrate_run_length(is_loud)
        stays_high = np.minimum.accumulate(rises_db[::-1])[::-1] > compute_median(rises_db[: half + 1]) + _RISE_DB
        results = iter(
            WearResult(score, WATCH, "louder within the baseline") if is_high else WearResult(score)
            for score, is_high in zip(scores, stays_high)
        )
        return [next(results) if used else WearResult(None, UNKNOWN, "its speed is not known") for used in is_used]

    def _describe_changes(self, rise_db: Array, band_excesses_db: Array, onsets: dict[str, float]) -> list[str]:
        changes = []
        if "line" in onsets:
            part = int(np.argmax(self.lines.compute_excesses(_LINE_RISE_DB)))
            changes.append(f"{[*PART_NAMES.values()][part]} lines {self.lines.compute_rises()[part]:+.0f} dB")
        median_db = float(compute_median(rise_db))
        is_broad = bool(onsets.keys() & {"broad", "level"}) and median_db > _RISE_DB / 2
        if is_broad:
            changes.append(f"{median_db:+.0f} dB across the spectrum")
        if onsets.keys() & {"broad", "level", "knocks", "local"}:
            peak = int(np.argmax(band_excesses_db))
            if not is_broad or rise_db[peak] > median_db + 2 * _RISE_DB:
                changes.append(self._describe_peak(rise_db, peak))
        elif "faint" in onsets:
            peak = int(np.argmax(self.faint.up + self.slow[:-1]))
            changes.append(self._describe_peak(remove_gain(self.slow[:-1]), peak))
        if "knocks" in onsets:
            changes.append("knocking")
        if "quieter" in onsets:
            changes.append(f"{-compute_median(self.recent[:-1]):.0f} dB quieter")
        if "duration" in onsets:
            ratio = float(np.exp(self.recent[-1]))
            changes.append(f"{abs(ratio - 1):.0%} {'longer' if ratio > 1 else 'shorter'}")
        return changes

    def _describe_peak(self, rise_db: Array, peak: int) -> str:
        """Return the size and the frequencies of the bands around `peak` that have at least half of its rise."""
        outside = np.flatnonzero(np.r_[True, rise_db < min(rise_db[peak], rise_db[peak] / 2), True]) - 1
        start = outside[outside < peak].max() + 1
        stop = outside[outside > peak].min()
        size_db = rise_db[start:stop].mean()
        low_hz, high_hz = compute_band_edges_hz(self.rate_hz)[[start, stop]]
        band = f"{low_hz:.0f}-{high_hz:.0f} Hz" if low_hz < 1000 else f"{low_hz / 1e3:.1f}-{high_hz / 1e3:.1f} kHz"
        digits = 1 if size_db < _RISE_DB else 0
        return f"{size_db:+.{digits}f} dB at {band}"


def _describe_gain_step(size_db: float, is_certain: bool) -> str:
    if is_certain:
        return f"a sudden, flat step of {size_db:+.0f} dB: the microphone or its gain has probably changed"
    return f"a sudden step of {size_db:+.0f} dB in a changeable sound: check the microphone, then the machine"


def _compute_level_rise_db(shifts_db: Array, bands_db: Array) -> Array:
    """Return how much the overall level rises if `bands_db` shift by each row of `shifts_db`."""
    power = 10 ** ((bands_db - bands_db.max()) / 10)
    return power_to_db(10 ** (shifts_db / 10) @ power / power.sum())


def _estimate_drift_db(levels_db: Array) -> float:
    """Return three standard deviations of `levels_db`, estimated from those above the median."""
    median_db, upper_db = np.percentile(levels_db, [50, 84])
    return float(3 * (upper_db - median_db))
