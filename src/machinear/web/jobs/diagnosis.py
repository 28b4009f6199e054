"""Jobs on one recording: a model's timeline, examples and verdict, and the spectrum analysis."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from machinear.core import UNKNOWN, Cause, Row, classify_label, feedback, format_count
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.recordings import read
from machinear.runtime import batch
from machinear.runtime.model import Model
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, find_episodes
from machinear.tasks.detection.units import compute_unit_verdict
from machinear.web.jobs.evaluations import read_summary
from machinear.web.jobs.runner import Job
from machinear.web.workspace.audio import resolve_channel_number

_MAX_FINDINGS = 6  # Two rows of cards.
_MAX_HEADLINE_LABELS = 3  # Besides the commonest; keeps the headline on one line.
_GROSS_SCORE_RATIO = 2.0  # No false alarm rate explains a score of this many times the threshold.
_CHANCE_DEVIATIONS = 3  # A count this many Poisson standard deviations above its mean is not chance.
_UNKNOWN_HEADLINE = "The model cannot judge this"


@dataclass(frozen=True)
class Prediction:
    """A model's rows for one recording.

    Attributes:
        test_scores: The figures of the model's evaluation in this workspace, if it has one.
        is_unit: Whether the recording is a unit of a batch, whose verdict must agree with the batch's.
    """

    model: Any
    recording: Path
    channel: Channel
    rows: list[Row]
    test_scores: Row
    is_unit: bool

    def select_rows(self, label: str) -> list[Row]:
        return [row for row in self.rows if row["label"] == label]

    def is_majority(self, rows: list[Row]) -> bool:
        return 2 * len(rows) > len(self.rows)

    def describe_unknown_rows(self) -> str:
        unknown = self.select_rows(UNKNOWN)
        if not unknown:
            return ""
        return f"{len(unknown):,} of {len(self.rows):,} pieces could not be judged: {_find_commonest_change(unknown)}."


def diagnose_recording(model: Model, request: Row, job: Job) -> None:
    """Run `model` on a recording. `request` has the fields of `routes.jobs.DiagnoseRequest`."""
    job.begin_stage("Listening")
    recording = job.get_recording(request["path"])
    channel = model.resolve_channel(request["channel"])
    rows = _predict_rows(model, recording, request["channel"])
    durations_s = _sum_durations(rows)
    counts = Counter(row["label"] for row in rows)
    healthy = _select_healthy_labels(model, counts)
    totals = [
        {"label": label, "count": counts[label], "seconds": duration_s, "healthy": label in healthy}
        for label, duration_s in durations_s.items()
    ]
    job.publish(kind=model.kind, rows=rows, shares=totals, channel=resolve_channel_number(recording, channel))
    job.publish(threshold=None, can_adapt=False)
    summary = read_summary(job.workspace, job.workspace.resolve_model_name(request["model"])) or {}
    prediction = Prediction(model, recording, channel, rows, summary.get("scores", {}), request["as_unit"])
    job.publish(**_EXPLAINERS[model.kind](prediction))


def analyze_spectrum(request: Row, job: Job) -> None:
    """Run `machinear.analyze`. `request` has the fields of `routes.jobs.AnalyzeRequest`."""
    from machinear.analysis.spectrum.survey import analyze

    job.begin_stage("Analysing")
    clip = Clip(str(job.get_recording(request["path"])), request["start"], request["end"])
    result = analyze(clip, **{key: request[key] for key in ("rpm", "unit", "sensitivity", "geometry", "channel")})
    tables = [[header, lines, title] for title, (header, lines) in result.format_tables().items()]
    values = result.as_dict(spectra=True)
    del values["path"]
    job.publish(**values, levels=list(result.format_levels().items()), tables=tables)


def _predict_rows(model: Model, recording: Path, channel: Channel) -> list[Row]:
    rows = list(batch.predict(model, recording, channel=channel))
    for row in rows:
        del row["path"]
    return rows


def _sum_durations(rows: list[Row]) -> dict[str, float]:
    """Return the total duration of each label in seconds, longest first."""
    durations_s: dict[str, float] = defaultdict(float)
    for row in rows:
        durations_s[row["label"]] += row["end"] - row["start"]
    return dict(sorted(durations_s.items(), key=lambda item: -item[1]))


def _select_healthy_labels(model: Model, labels: Iterable[str]) -> set[str]:
    """Return the model's healthy classes, or else those of `labels` whose names mean healthy."""
    return set(model.healthy_classes) or {label for label in labels if classify_label(label) == "healthy"}


def _find_commonest_change(rows: list[Row]) -> str:
    [(cause, _)] = Counter(row.get("cause") for row in rows).most_common(1)
    change = next(row.get("change") for row in rows if row.get("cause") == cause)
    return change or "they are silent, or unlike the machine that it learned"


def _make_verdict(tone: str, headline: str, detail: str) -> Row:
    return {"tone": tone, "headline": headline, "detail": detail.strip()}


def _select_examples(prediction: Prediction) -> list[Row]:
    """Return the most certain row of each common label, and the least certain row overall."""
    labels = list(_sum_durations(prediction.rows))[: _MAX_FINDINGS - 1]
    clearest = [max(prediction.select_rows(label), key=lambda row: row["score"]) for label in labels]
    examples = [row | {"why": "An example" if row["label"] == UNKNOWN else "The clearest"} for row in clearest]
    classified = [row for row in prediction.rows if row["label"] != UNKNOWN]
    least_certain = min(classified, key=lambda row: row["score"], default=None)
    if least_certain and least_certain not in clearest:
        examples.append(least_certain | {"why": "The least certain"})
    return examples


def _explain_segmenter(prediction: Prediction) -> Row:
    counts = Counter(row["label"] for row in prediction.rows)
    detail = ", ".join(f"{count:,} {label}" for label, count in counts.most_common(_MAX_FINDINGS))
    headline = f"{format_count(len(prediction.rows), 'event')} found"
    verdict = _make_verdict("info", headline, detail or "Nothing here is like its events.")
    return verdict | {"findings": _select_examples(prediction)}


def _explain_classifier(prediction: Prediction) -> Row:
    return _make_classifier_verdict(prediction) | {"findings": _select_examples(prediction)}


def _make_classifier_verdict(prediction: Prediction) -> Row:
    rows = prediction.rows
    unknown_text = prediction.describe_unknown_rows()
    novel = [row for row in rows if row.get("cause") == Cause.NOT_HEALTHY]
    if prediction.is_majority(novel):
        detail = f"{len(novel):,} of {len(rows):,} pieces are neither healthy nor any fault that it was taught."
        return _make_verdict("bad", f"Something changed: {_find_commonest_change(novel)}", detail)
    if prediction.is_majority(prediction.select_rows(UNKNOWN)):
        return _make_verdict("warn", _UNKNOWN_HEADLINE, unknown_text)
    counts = Counter(row["label"] for row in rows if row["label"] != UNKNOWN)
    label, *others = (label for label, _ in counts.most_common())
    headline = f"Sounds like {label}"
    if others:
        headline += f", and in parts like {' and '.join(others[:_MAX_HEADLINE_LABELS])}"
    healthy = _select_healthy_labels(prediction.model, prediction.model.class_labels)
    faults = [name for name in counts if name not in healthy and classify_label(name) != "state"]
    if not healthy:
        tone = "bad" if classify_label(label) == "faulty" else "info"
    elif label in faults:
        tone = "bad"
    elif faults or unknown_text:
        tone = "warn"
    else:
        tone = "good" if label in healthy else "info"
    return _make_verdict(tone, headline, f"{counts[label]:,} of {len(rows):,} pieces are {label}. {unknown_text}")


def _explain_detector(prediction: Prediction) -> Row:
    model = prediction.model
    findings = []
    for row, duration_s in find_episodes(prediction.rows)[:_MAX_FINDINGS]:
        audio = read(prediction.recording, row["start"], row["end"], channel=prediction.channel)
        curves = zip(("hz", "before_db", "after_db"), model.compute_spectra(audio))
        spectra = {name: values.round(2).tolist() for name, values in curves}
        findings.append(row | {"why": f"Worst moment of {duration_s:.4g} s", "spectra": spectra})
    verdict = _make_detector_verdict(prediction, findings[0] if findings else None)
    return verdict | {"findings": findings, "threshold": model.threshold, "can_adapt": model.can_adapt}


def _is_beyond_chance(prediction: Prediction, worst: Row, false_alarm_rate: float) -> bool:
    """Return whether false alarms do not explain the anomalous rows, of which `worst` has the highest score."""
    anomalous_count = len(prediction.select_rows(ANOMALOUS))
    classified_count = len(prediction.rows) - len(prediction.select_rows(UNKNOWN))
    expected_count = classified_count * false_alarm_rate
    return (
        anomalous_count > max(1, expected_count + _CHANCE_DEVIATIONS * math.sqrt(expected_count))
        or 2 * anomalous_count >= classified_count
        or worst["score"] >= _GROSS_SCORE_RATIO * prediction.model.threshold
    )


def _make_detector_verdict(prediction: Prediction, worst: Row | None) -> Row:
    rows = prediction.rows
    unknown_text = prediction.describe_unknown_rows()
    target_rate = prediction.model.metadata.get("false_alarms", 0.0)
    measured_rate = prediction.test_scores.get("false_alarms")
    if measured_rate is None:
        baseline = f"it was set to flag {100 * target_rate:g}% of normal sound, which was not tested here"
    else:
        baseline = f"in its test it flagged {100 * measured_rate:.3g}% of normal sound"
    anomalous_count = len(prediction.select_rows(ANOMALOUS))
    detail = f"{anomalous_count:,} of {len(rows):,} pieces are anomalous; {baseline}. {unknown_text}"
    if prediction.is_unit:
        unit = compute_unit_verdict(rows, prediction.model.threshold)
        change = unit["change"] if unit["label"] == ANOMALOUS else None
        is_unknown = unit["label"] == UNKNOWN
    else:
        is_changed = worst and _is_beyond_chance(prediction, worst, max(target_rate, measured_rate or 0.0))
        change = worst["change"] if worst and is_changed else None
        is_unknown = prediction.is_majority(prediction.select_rows(UNKNOWN))
    if change is not None:
        return _make_verdict("bad", f"Something changed: {change}", detail)
    if is_unknown:
        return _make_verdict("warn", _UNKNOWN_HEADLINE, unknown_text)
    if worst:
        return _make_verdict("warn", "A few moments are a little unusual", detail)
    stopped = [row for row in rows if row.get("cause") == Cause.STOPPED]
    if prediction.is_majority(stopped):
        detail = f"{len(stopped):,} of {len(rows):,} pieces are like its usual stops."
        return _make_verdict("info", "The machine is stopped", detail)
    detail = f"{len(prediction.select_rows(NORMAL)):,} pieces are normal. {unknown_text}"
    if unknown_text:
        return _make_verdict("warn", "What it can judge sounds normal", detail)
    return _make_verdict("good", "Sounds normal", detail)


def _explain_cycles(prediction: Prediction) -> Row:
    with feedback.use_listener(feedback.ProgressOnlyListener()):
        steps = _predict_rows(prediction.model.select_table("steps"), prediction.recording, prediction.channel)
    cycle_count = sum(row["program"] is not None for row in prediction.rows)
    cycles = format_count(cycle_count, "cycle")
    anomalous = sorted(prediction.select_rows(ANOMALOUS), key=lambda row: -row["score"])
    unknown = prediction.select_rows(UNKNOWN)
    unknown_text = ""
    if unknown:
        unknown_text = f"{format_count(len(unknown), 'span')} could not be judged: {_find_commonest_change(unknown)}."
    if anomalous:
        headline = f"{len(anomalous):,} of {cycles} {'is' if len(anomalous) == 1 else 'are'} anomalous"
        verdict = _make_verdict("bad", headline, f"The worst: {anomalous[0]['change']}. {unknown_text}")
    elif not prediction.select_rows(NORMAL):
        verdict = _make_verdict("warn", "No whole cycle could be judged", unknown_text or "The machine seems idle.")
    elif unknown:
        verdict = _make_verdict("warn", "The cycles that it can judge are normal", unknown_text)
    else:
        verdict = _make_verdict("good", "Every cycle is normal", f"It found {cycles}.")
    findings = [row | {"why": "Anomalous cycle"} for row in anomalous[:_MAX_FINDINGS]]
    return verdict | {"findings": findings, "steps": steps, "threshold": prediction.model.threshold}


def _explain_regressor(prediction: Prediction) -> Row:
    target = prediction.model.target
    unknown_text = prediction.describe_unknown_rows()
    estimated = sorted((row for row in prediction.rows if row["label"] != UNKNOWN), key=lambda row: row["value"])
    if not estimated or prediction.is_majority(prediction.select_rows(UNKNOWN)):
        return _make_verdict("warn", _UNKNOWN_HEADLINE, unknown_text) | {"findings": [], "target": target}
    lowest: Row = estimated[0] | {"why": "The lowest"}
    highest: Row = estimated[-1] | {"why": "The highest"}
    headline = f"{target}: median {_format_value(median(row['value'] for row in estimated))}"
    detail = f"From {_format_value(lowest['value'])} to {_format_value(highest['value'])}. {unknown_text}"
    verdict = _make_verdict("warn" if unknown_text else "info", headline, detail)
    return verdict | {"findings": [lowest, highest][: len(estimated)], "target": target}


def _format_value(value: float) -> str:
    """Return `value` to four significant digits, with thousands separators."""
    return f"{float(f'{value:.4g}'):,.12g}"


_EXPLAINERS: dict[str, Callable[[Prediction], Row]] = {
    "segmenter": _explain_segmenter,
    "classifier": _explain_classifier,
    "detector": _explain_detector,
    "cycle": _explain_cycles,
    "regressor": _explain_regressor,
}
