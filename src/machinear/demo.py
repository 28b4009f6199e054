"""The demo: each job in turn on simulated machines, in one report."""

from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from machinear.analysis.clustering.discover import discover
from machinear.analysis.clustering.report import add_discovery
from machinear.analysis.wear.report import add_trend
from machinear.analysis.wear.trend import trend
from machinear.core import Audio, InputError, Remedy, Row
from machinear.io.recordings import encode
from machinear.io.tables import write_table
from machinear.reports.page import Report
from machinear.simulate.bay import CYCLE_FAULTS, robot_bay, robot_cell
from machinear.simulate.motor import FAULTS, motor
from machinear.tasks.base import Task
from machinear.tasks.classification.task import Classification
from machinear.tasks.cycles import report as cycle_report
from machinear.tasks.cycles.task import Cycles
from machinear.tasks.detection import report as detection_report
from machinear.tasks.detection.base import ANOMALOUS, NORMAL
from machinear.tasks.detection.task import Detection
from machinear.tasks.report import add_evaluation
from machinear.tasks.segmentation import report as segmentation_report
from machinear.tasks.segmentation.metrics import compute_event_scores, rows_to_events
from machinear.tasks.segmentation.task import Segmentation

_MOTOR_RATE_HZ = 16_000  # Holds the simulated bearing's resonance.
_MOTOR_DAY_COUNT = 4  # Each day is one fold of the cross-validation.
_TRAINING_RPMS = (900, 1200, 1500, 1800)
_INTERPOLATED_RPMS = (1050, 1350, 1650)
_EXTRAPOLATED_RPM = 2900
_BAY_DAY_COUNT = 8
_BAY_DAY_S = 40
_FIRST_WORN_DAY = 5
_TRAINING_CYCLE_COUNT = 30
_SHIFT_CYCLE_COUNT = 20
_MARKER_NAME = ".machinear-demo"  # Marks a directory whose files the demo may replace.


class Demo:
    """Each of `steps` writes its files into `directory`, adds to the report, and returns a line for the terminal."""

    def __init__(self, directory: Path, seed: int) -> None:
        if directory.is_dir() and any(directory.iterdir()) and not (directory / _MARKER_NAME).exists():
            raise InputError(
                f"{directory} already holds other files.", Remedy("Name a new one with {option}.", "--folder")
            )
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _MARKER_NAME).touch()
        self.directory = directory
        self._seed = seed
        self._seeds = iter(np.random.SeedSequence(seed).generate_state(100).tolist())
        self._report = Report("The machinear demo", "Simulated motors and a simulated robot; no real recordings")
        self._moves: list[Row] = []
        self.steps = [
            self.classify_faults,
            self.detect_anomalies,
            self.compare_speeds,
            self.segment_moves,
            self.cluster_moves,
            self.track_wear,
            self.supervise_cycles,
        ]

    def save_report(self) -> Path:
        """Write the report of the steps that have run, and return its path."""
        path = self.directory / "report.html"
        self._report.save(path)
        return path

    def _write_audio(self, name: str, audio: Audio) -> Path:
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        encode(path, audio)
        return path

    def _simulate_motor(self, fault: str, duration_s: float, rpm: float = 1480, severity: float = 1) -> Audio:
        return motor(fault, duration_s, rate_hz=_MOTOR_RATE_HZ, rpm=rpm, severity=severity, seed=next(self._seeds))

    def classify_faults(self) -> str:
        rows = []
        for day, fault in product(range(_MOTOR_DAY_COUNT), FAULTS):
            audio = self._simulate_motor(fault, 12, rpm=1450 + 15 * day, severity=0.7 + 0.2 * day)
            path = self._write_audio(f"motors/{fault}-day{day + 1}.wav", audio)
            rows.append({"path": path, "label": fault, "group": f"day{day + 1}"})
        write_table(rows, self.directory / "motors.csv")
        task = Classification(seed=self._seed)
        data = task.load(self.directory / "motors.csv")
        evaluation = task.cross_validate(data, ["default", "motor-splines"])
        task.train(data).save(self.directory / "motor.ear")
        self._report.add_chapter("Naming a motor's fault", "Four faults, recorded on four days at different speeds.")
        add_evaluation(self._report, evaluation)
        default, paper = (scores.figures["balanced_accuracy"] for scores in evaluation.scores)
        return (
            f"Named motor faults on unseen days: {default:.0%} right, against {paper:.0%} by the motor paper's method."
        )

    def detect_anomalies(self) -> str:
        task = Detection(seed=self._seed)
        model = task.train(task.load(self._write_audio("motor-healthy.wav", self._simulate_motor("healthy", 120))))
        model.save(self.directory / "normal.ear")
        stages = [("healthy", 20), ("bearing", 6), ("healthy", 14), ("unbalance", 6), ("healthy", 8)]
        shift = Audio(np.concatenate([self._simulate_motor(*stage).samples for stage in stages]), _MOTOR_RATE_HZ)
        rows = model.predict(self._write_audio("motor-shift.wav", shift))
        self._report.add_chapter(
            "Flagging the unusual", "Learned from healthy sound alone. Faults come at 20 s and at 40 s."
        )
        detection_report.add_predictions(self._report, model, rows)
        worst = max(rows, key=lambda row: row["score"])
        flagged_count = sum(row["label"] == ANOMALOUS for row in rows)
        return f"Flagged {flagged_count} s of a shift with 12 s of faults it had never heard. Worst: {worst['change']}."

    def compare_speeds(self) -> str:
        test_rpms = (*_INTERPOLATED_RPMS, _EXTRAPOLATED_RPM)
        faults = ("healthy", "bearing")
        training_table = self._write_speed_table("speeds.csv", _TRAINING_RPMS, faults, 15)
        test_table = self._write_speed_table("new-speeds.csv", test_rpms, faults, 5)
        tasks: list[Task] = [Classification(seed=self._seed), Detection(seed=self._seed)]
        predictions = []
        for task in tasks:
            model = task.train(task.load(training_table))
            model.save(self.directory / f"speeds-{task.kind}.ear")
            predictions.append(model.predict(test_table))
        rpm_list = ", ".join(map(str, _TRAINING_RPMS))
        self._report.add_chapter(
            "One motor at several speeds", f"Learned at {rpm_list} rpm, from a table's rpm column."
        )
        self._report.add_table(
            ["rpm", "Truth", "The classifier says", "The detector says"],
            (
                [*case, *(_describe_majority(rows, *case) for rows in predictions)]
                for case in product(test_rpms, faults)
            ),
        )
        accuracy = np.mean([row["label"] == row["truth"] for row in predictions[0] if row["rpm"] != _EXTRAPOLATED_RPM])
        return (
            f"Learned one motor at {len(_TRAINING_RPMS)} speeds, and named {accuracy:.0%} right at the speeds between. "
            f"Far above them it says {_describe_majority(predictions[0], _EXTRAPOLATED_RPM, 'healthy')}."
        )

    def _write_speed_table(self, name: str, rpms: tuple[int, ...], faults: tuple[str, ...], duration_s: int) -> Path:
        rows: list[Row] = []
        for rpm, fault in product(rpms, faults):
            path = self._write_audio(f"speeds/{fault}-{rpm}rpm.wav", self._simulate_motor(fault, duration_s, rpm))
            columns = {"label": fault, "rpm": rpm, "group": f"{rpm} rpm"}
            rows += ({"path": path, "start": start, "end": start + 1} | columns for start in range(duration_s))
        write_table(rows, self.directory / name)
        return self.directory / name

    def segment_moves(self) -> str:
        training = robot_bay(150, seed=next(self._seeds))
        shift = robot_bay(180, seed=next(self._seeds))
        path = self._write_audio("labelled/bay.wav", training.audio)
        labels = [{"start": move.start_s, "end": move.end_s, "label": move.label} for move in training.moves]
        write_table(labels, path.with_suffix(".txt"))
        task = Segmentation(seed=self._seed)
        self._segmenter = task.train(task.load(path.parent))
        self._segmenter.save(self.directory / "arm.ear")
        self._moves = self._segmenter.predict(self._write_audio("bay-shift.wav", shift.audio))
        write_table(self._moves, self.directory / "moves.csv")
        self._report.add_chapter(
            "Finding a robot's moves", "The base (y) is loud. The arm (x) is a faint whistle at 23-24 kHz."
        )
        segmentation_report.add_predictions(self._report, self._segmenter, self._moves)
        f1 = compute_event_scores([(shift.segments, rows_to_events(self._moves), shift.audio.duration_s)])["event_f1"]
        return f"Found {len(self._moves)} robot moves where there were {len(shift.moves)}: event F1 {f1:.2f}."

    def cluster_moves(self) -> str:
        result = discover(self._moves, seed=self._seed)
        write_table(result.rows, self.directory / "kinds.csv")
        self._report.add_chapter("Grouping the moves", "No labels beyond the axis. The robot has 15 kinds of move.")
        add_discovery(self._report, result)
        return f"Grouped the moves, of which there are 15 kinds: {result.summary()}"

    def track_wear(self) -> str:
        paths = []
        for day in range(1, _BAY_DAY_COUNT + 1):
            scene = robot_bay(_BAY_DAY_S, seed=next(self._seeds), wear={"y": max(0, 0.2 * (day + 1 - _FIRST_WORN_DAY))})
            paths.append(self._write_audio(f"days/bay_2025-03-{day:02}_080000.wav", scene.audio))
        result = trend(self._segmenter.predict(paths), baseline="3d")
        write_table(result.rows, self.directory / "wear.csv")
        self._report.add_chapter(
            "Following wear", f"The base (y) starts to wear on day {_FIRST_WORN_DAY} of {_BAY_DAY_COUNT}."
        )
        add_trend(self._report, result)
        states = (
            f"{line['series']} is {line['status']}" + (f" since {line['since']}" if line["since"] else "")
            for line in result.summary()
        )
        return f"Followed {_BAY_DAY_COUNT} days in which axis y wears: {'; '.join(states)}."

    def supervise_cycles(self) -> str:
        healthy = robot_cell(_TRAINING_CYCLE_COUNT, seed=next(self._seeds))
        faults = dict(zip(range(3, _SHIFT_CYCLE_COUNT, 3), CYCLE_FAULTS))
        shift = robot_cell(_SHIFT_CYCLE_COUNT, seed=next(self._seeds), faults=faults)
        task = Cycles(seed=self._seed)
        model = task.train(task.load(self._write_audio("cell-healthy.wav", healthy.audio)))
        model.save(self.directory / "cell.ear")
        rows = model.predict(self._write_audio("cell-shift.wav", shift.audio))
        write_table(rows, self.directory / "cycles.csv")
        self._report.add_chapter(
            "Supervising a robot's cycle",
            f"Learned from {_TRAINING_CYCLE_COUNT} healthy cycles with no labels. In the shift, one move is skipped, "
            "repeated, swapped with the next, followed by a stall, and slower, in one cycle each.",
        )
        cycle_report.add_predictions(self._report, model, rows)
        changes = [row["change"] for row in rows if row["label"] == ANOMALOUS]
        return (
            f"Learned a robot's cycle with no labels, and flagged {len(changes)} of {len(rows)} cycles in a shift with "
            f"{len(faults)} faulty ones: {'; '.join(changes)}."
        )


def _describe_majority(rows: list[Row], rpm: int, fault: str) -> str:
    """Return the commonest label among the rows of one speed and truth, with its count and its `change`."""
    matching = [row for row in rows if (row["rpm"], row["truth"]) == (rpm, fault)]
    [(label, count)] = Counter(row["label"] for row in matching).most_common(1)
    change = next(row["change"] for row in matching if row["label"] == label)
    return f"{label} ({count} of {len(matching)})" + (f": {change}" if label != NORMAL and change else "")
