"""Detectors trained on healthy sound alone: on real clips, altered clips, replayed shifts and unseen faults."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import machinear
from benchmarks.alterations import Alteration, make_alterations
from benchmarks.common import print_table
from machinear.alarms.records import FAULT, Policy
from machinear.alarms.replay import replay_rows
from machinear.core import Array, Audio, Row
from machinear.io.clips import resolve_clips
from machinear.io.parallel import map_clips
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, DetectorModel
from machinear.tasks.detection.evaluation import compute_auc

RECIPES = ("default", "autoencoder")
SHIFT_SETS = ("drone", "laser")  # Their faults are clear enough that a missed alarm is the rules' failure.
UNSEEN_FAULT_SETS = {
    "drone": ("broken0", "broken3", "broken1"),
    "laser": ("cutting_in_focus", "marking", "cutting_not_in_focus"),
}
"""For each set: its healthy class, the fault in the training data, and a fault that is not in it."""

BASELINE_S = 30  # Unaltered healthy sound around each change; the default time for an alarm to clear.
CHANGE_S = 60  # Each change, stop and continuous fault lasts several times the default alarm delay.
BURST_S = 4  # An intermittent fault sounds for half the default alarm delay...
PAUSE_S = 16  # ...and pauses for twice that delay.
BURST_COUNT = 15  # Five minutes in all.
STOP_AMPLITUDE_RATIO = 30  # A stopped machine leaves noise about 30 dB below its running level.


@dataclass(frozen=True)
class EvaluationClips:
    """The mono samples of a set's real test clips."""

    healthy: list[Array]
    faulty: list[Array]
    rate_hz: int


def run(data_directory: Path, scratch_directory: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    alterations = make_alterations(data_directory)
    real_rows = []
    shift_rows = []
    flagged_fractions: dict[str, list[list[float]]] = {recipe: [] for recipe in RECIPES}
    for directory in sorted(data_directory.glob("healthy/*")):
        clips = read_test_clips(directory / "test.csv")
        for recipe in RECIPES:
            model = machinear.Detector(recipe=recipe).fit(directory / "train.csv").model_
            real_rows.append([directory.name, recipe, *summarize_predictions(model.predict(directory / "test.csv"))])
            flagged_fractions[recipe].append(
                [measure_flagged_fraction(model, clips, name, alter) for name, alter in alterations.items()]
            )
            if directory.name in SHIFT_SETS:
                shift_rows.append([directory.name, recipe, *replay_shifts(model, clips, alterations)])

    print_table(
        "Real clips, with the threshold set for 1%", ["Set", "Recipe", "False alarms", "Caught", "AUC"], real_rows
    )
    print_table(
        "Fraction of altered healthy clips that are flagged, averaged over the sets",
        ["Recipe", *alterations],
        [[recipe, *np.mean(fractions, axis=0).tolist()] for recipe, fractions in flagged_fractions.items()],
    )
    print_table(
        "Shifts, replayed through the alarm rules",
        ["Set", "Recipe", "False alarms", "Faults missed, of 4", "Seconds to a continuous fault's alarm"],
        shift_rows,
    )
    print_table(
        "Fraction of an unseen fault that passes as healthy",
        ["Set", "Classifier", *RECIPES],
        ([name, *measure_unseen_fault(data_directory, name)] for name in UNSEEN_FAULT_SETS),
    )


def read_clips(table_path: Path) -> list[tuple[Audio, Row]]:
    """Return the audio and the row of each clip in a table."""
    results = map_clips(
        lambda reader, clip: (Audio(clip.read_samples(reader), reader.rate_hz), clip.row), resolve_clips(table_path)
    )
    return [result for _, result in results]


def read_test_clips(table_path: Path) -> EvaluationClips:
    clips = read_clips(table_path)
    return EvaluationClips(
        healthy=[audio.samples for audio, row in clips if row["label"] == NORMAL],
        faulty=[audio.samples for audio, row in clips if row["label"] == ANOMALOUS],
        rate_hz=clips[0][0].rate_hz,
    )


def summarize_predictions(rows: list[Row]) -> list[float | str]:
    """Return the fractions of healthy and of faulty rows that are not `normal`, and the AUC. "-" means undefined."""
    fractions: list[float | str] = []
    for truth in (NORMAL, ANOMALOUS):
        is_flagged = [row["label"] != NORMAL for row in rows if row["truth"] == truth]
        fractions.append(float(np.mean(is_flagged)) if is_flagged else "-")
    return [*fractions, compute_auc(rows) or "-"]


def measure_flagged_fraction(model: DetectorModel, clips: EvaluationClips, name: str, alter: Alteration) -> float:
    """Return the fraction of healthy clips that `model` flags after the alteration `name`.

    `unknown` counts as flagged after a change of gain or speed. It is a valid answer during speech, and it does not
    count as catching a fault.
    """
    generator = np.random.default_rng(0)
    is_flagged = []
    for samples in clips.healthy:
        altered = alter(samples, clips.rate_hz, generator)
        label = model.combine_results(model.predict_batch(altered[None], clips.rate_hz))["label"]
        is_flagged.append(label != NORMAL if name in ("gain", "speed") else label == ANOMALOUS)
    return float(np.mean(is_flagged))


def replay_shifts(model: DetectorModel, clips: EvaluationClips, alterations: dict[str, Alteration]) -> list[object]:
    """Replay four shifts that each end in a fault.

    Returns:
        The number of false alarms, the number of missed faults, and the delay in seconds for the first shift's fault.
    """
    healthy = cycle(clips.healthy)
    faulty = cycle(clips.faulty)
    clip_length = len(clips.healthy[0])

    def take_clips(source: Iterator[Array], duration_s: float) -> list[Array]:
        return list(islice(source, round(duration_s * clips.rate_hz / clip_length)))

    def take_altered_clips(name: str) -> list[Array]:
        # Speech differs from clip to clip. One seed keeps every other alteration constant.
        return [
            alterations[name](samples, clips.rate_hz, np.random.default_rng(index if name == "speech" else 1))
            for index, samples in enumerate(take_clips(healthy, CHANGE_S))
        ]

    def measure_alarm_delays(before: Sequence[Array], fault: Sequence[Array]) -> list[float]:
        """Return each fault alarm's time in seconds after the fault's onset. A false alarm's is not positive."""
        samples = np.concatenate([np.resize(clip, clip_length) for clip in (*before, *fault)])
        alarms = replay_rows(model.predict(Audio(samples, clips.rate_hz)), Policy.for_rows(model.piece_s))
        onset_s = len(before) * clip_length / clips.rate_hz
        return [alarm.raised - onset_s for alarm in alarms if alarm.kind == FAULT]

    baseline = take_clips(healthy, BASELINE_S)
    stop_shape = (CHANGE_S * clips.rate_hz // clip_length, clip_length)
    stop = list(np.random.default_rng(0).normal(0, clips.healthy[0].std() / STOP_AMPLITUDE_RATIO, stop_shape))
    nuisance_clips = []
    for name in ("gain", "speed", "speech"):
        nuisance_clips += take_altered_clips(name) + baseline
    intermittent_fault = []
    for _ in range(BURST_COUNT):
        intermittent_fault += take_clips(faulty, BURST_S) + take_clips(healthy, PAUSE_S)
    delays_by_shift = [
        measure_alarm_delays(baseline, take_clips(faulty, CHANGE_S)),
        measure_alarm_delays(baseline, take_altered_clips("squeal")),
        measure_alarm_delays(baseline + nuisance_clips + stop, take_clips(faulty, CHANGE_S)),
        measure_alarm_delays(baseline, intermittent_fault),
    ]
    false_alarm_count = sum(delay_s <= 0 for delays_s in delays_by_shift for delay_s in delays_s)
    missed_count = sum(all(delay_s <= 0 for delay_s in delays_s) for delays_s in delays_by_shift)
    first_delay_s = next((round(delay_s) for delay_s in delays_by_shift[0] if delay_s > 0), "-")
    return [false_alarm_count, missed_count, first_delay_s]


def measure_unseen_fault(data_directory: Path, set_name: str) -> Iterator[float]:
    """Yield the fraction of the unseen fault's clips that pass, for a classifier and for each of `RECIPES`."""
    healthy_label, known_fault, unseen_fault = UNSEEN_FAULT_SETS[set_name]
    clips = read_clips(data_directory / "clips" / set_name / "clips.csv")
    training = [(audio, row) for audio, row in clips if row["label"] in (healthy_label, known_fault)]
    training_audio = [audio for audio, _ in training]
    labels = ["healthy" if row["label"] == healthy_label else "fault" for _, row in training]
    groups = [row["group"] for _, row in training]
    unseen_audio = [audio for audio, row in clips if row["label"] == unseen_fault]
    for estimator in (machinear.Classifier(), *(machinear.Detector(recipe=recipe) for recipe in RECIPES)):
        rows = estimator.fit(training_audio, labels, groups=groups).model_.predict(unseen_audio)
        yield float(np.mean([row["label"] in ("healthy", NORMAL) for row in rows]))
