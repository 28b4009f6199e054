"""Which rows of which models raise alarms, and what --check reports about that."""

import math
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from plant import NOON, RATE_HZ, RECORDING, Plant, simulate_audio

import machinear
from machinear.monitor.alarms.registry import AlarmRegistry
from machinear.monitor.config import read_config
from machinear.monitor.sources.watchdog import Watchdog
from machinear.monitor.store.writer import StoreWriter
from machinear.simulate.motor import motor


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


def prepare_classifier(plant, healthy_label, faulty_label, **settings):
    """Save a classifier as names.ear, and a recording whose fault starts at 12 s."""
    faults = ["healthy", "bearing"] * 20
    clips = [motor(fault, 1, rate_hz=RATE_HZ, severity=3, seed=seed) for seed, fault in enumerate(faults)]
    machinear.Classifier(**settings).fit(clips, [healthy_label, faulty_label] * 20).save(plant.directory / "names.ear")
    plant.write_recording(RECORDING, ("healthy", 12), ("bearing", 12))


def replay_classifier(plant, cli, *lines):
    plant.configure(f"file:{RECORDING}", *lines, models='"names.ear"')
    assert cli("monitor", plant.settings).code == 0
    return [(alarm["cause"], alarm["began"] - NOON) for alarm in plant.store.alarms()]


@pytest.mark.parametrize(
    ("label", "settings"), [("healthy", {}), ("type A", {"normal": ["type A"]})], ids=["by name", "declared"]
)
def test_classifier_alarms_on_the_classes_that_are_not_healthy(plant, cli, label, settings):
    prepare_classifier(plant, label, "bearing", **settings)

    assert replay_classifier(plant, cli) == [("bearing", 12)]


def test_ambiguous_classes_require_alarm_on(plant, cli):
    prepare_classifier(plant, "type A", "type B")
    plant.configure(f"file:{RECORDING}", models='"names.ear"')

    result = cli("monitor", plant.settings)

    assert result.code == 2
    assert "alarm_on" in result.err
    assert "type A, type B" in result.err
    assert replay_classifier(plant, cli, 'alarm_on = "Type B"') == [("type B", 12)]


def test_classifier_beside_a_detector_ignores_a_coast_down(plant, cli):
    prepare_classifier(plant, "healthy", "bearing")
    samples = simulate_audio(("healthy", 5), ("bearing", 14), ("healthy", 10)).samples
    samples[5 * RATE_HZ : 19 * RATE_HZ] *= np.geomspace(0.7, 0.45, 14 * RATE_HZ)
    samples[19 * RATE_HZ :] = np.random.default_rng(0).normal(0, samples.std() / 50, 10 * RATE_HZ)
    plant.write_audio(RECORDING, samples)
    plant.configure(f"file:{RECORDING}", models='["names.ear", "motor.ear"]')

    cli("monitor", plant.settings)

    assert sum(row["label"] == "bearing" for row in plant.store.list_rows("m1", "names")) > 8
    assert [alarm["kind"] for alarm in plant.store.alarms()] == ["stopped"]


@pytest.mark.parametrize(
    ("setting", "expected_texts"),
    [
        # With no alarm in 300 s, the Poisson bound is -ln(0.05) in 300 s.
        ("", ["no false alarm in 5.0 min: at most 6,000 a week", "time to alarm: 8 s", "squeal"]),
        ("threshold = 50", ["squeal never, leak never, knocks never"]),
        ("threshold = 0.05", ["false alarm in 5.0 min: 2,000 a week"]),
    ],
    ids=["default", "high threshold", "low threshold"],
)
def test_check_reports_false_alarms_and_delays(plant, cli, setting, expected_texts):
    plant.configure("folder:incoming", setting)

    output = cli("monitor", plant.settings, "--check").out

    assert all(text in output for text in expected_texts), output


@pytest.mark.parametrize("options", [["--check"], []], ids=["check", "run"])
def test_format_1_detector_gets_advice_to_train_again(plant, cli, options):
    shutil.copy(Path(__file__).parents[1] / "released/1/detector.ear", plant.directory / "motor.ear")
    plant.write_recording(RECORDING, ("healthy", 2))
    plant.configure(f"file:{RECORDING}")

    result = cli("monitor", plant.settings, *options)

    assert result.code == 0
    assert "motor" in result.err
    assert "Train it again" in result.err


def test_units_get_the_verdicts_of_inspect(plant, cli):
    for minute, fault in enumerate(["healthy", "bearing", "silence", "healthy"], 1):
        plant.write_recording(f"incoming/20250331T120{minute}00Z.wav", (fault, 3))
    plant.configure("file:incoming", "units = true")

    cli("monitor", plant.settings)
    cli("inspect", "motor.ear", "incoming", "-o", "units.csv")

    verdicts = [row["verdict"] for row in plant.store.iter_rows(model="unit")]
    assert verdicts == [row["verdict"] for row in machinear.read_table("units.csv")]
    assert verdicts == ["pass", "fail", "unknown", "pass"]
    messages = [alarm["message"].partition(":")[0] for alarm in plant.store.alarms(kind="unit")]
    assert messages == ["20250331T120300Z.wav cannot be scored", "20250331T120200Z.wav fails"]
    simulations = [plant.store.simulate_threshold("m1", "motor", threshold) for threshold in (0.01, 1, 500)]
    assert [len(simulation["alarms"]) for simulation in simulations] == [3, 1, 0]


@pytest.mark.parametrize(
    ("setting", "expected_alarms"),
    [("limits = {speed = {min = 1250, max = 1500}}", [("low", 30), ("high", 15)]), ("", [])],
    ids=["with limits", "without limits"],
)
def test_regressor_stores_its_values_and_alarms_outside_its_limits(plant, cli, setting, expected_alarms):
    def simulate_speeds(speeds_rpm, duration_s):
        return [
            motor("healthy", duration_s, rate_hz=RATE_HZ, rpm=rpm, seed=seed) for seed, rpm in enumerate(speeds_rpm)
        ]

    speeds_rpm = np.repeat([1100, 1250, 1400, 1550, 1700], 6)
    machinear.Regressor().fit(simulate_speeds(speeds_rpm, 1), speeds_rpm).save(plant.directory / "speed.ear")
    plant.write_audio(RECORDING, np.concatenate([part.samples for part in simulate_speeds([1400, 1620, 1150], 15)]))
    plant.configure(f"file:{RECORDING}", setting, models='"speed.ear"')

    assert cli("monitor", plant.settings).code == 0

    values = [row["value"] for row in plant.store.list_rows("m1", "speed")]
    assert values == pytest.approx(np.repeat([1400, 1620, 1150], 15), rel=0.03)
    alarms = plant.store.alarms(kind="regressor")
    assert [(alarm["cause"], alarm["began"] - NOON) for alarm in alarms] == expected_alarms
    assert all("the limit of 1" in alarm["message"] for alarm in alarms)


def test_flapping_source_settles_into_one_lasting_alarm(plant):
    plant.configure("device:any")
    writer = plant.enter_context(closing(StoreWriter(plant.directory / "data")))
    registry = AlarmRegistry(writer, lambda *_: None, math.inf)
    watchdog = Watchdog(read_config(plant.settings).sensor[0], writer, registry)
    watchdog.recovery_s = 3

    for second in range(1000):
        watchdog.record_audio(NOON + second, 1, is_silent=second % 20 < 8)
    assert (registry.raised_count, len(registry.list_active())) == (5, 1)

    watchdog.record_audio(NOON + 1000, 60, is_silent=False)
    assert not registry.list_active()
