"""The sources of `chatter`'s speed, and its tracking of speed changes."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import machinear
from machinear.analysis.chatter import ChatterStream
from machinear.core import Audio, Context
from machinear.io.recordings import encode
from machinear.simulate.cutting import Cut, cutting_sound, growth

DURATION_S = 4
SAMPLE_COUNT = DURATION_S * 16_000
RUN_UP = (1, 1.3)
OVERRIDE = (1,) * 10 + (8 / 7,) * 11
FACING = tuple(1 / np.linspace(1, 1 / 1.25, 21))


@cache
def simulate_cut(cut, speeds):
    return cutting_sound(cut, DURATION_S, speeds=speeds).samples


@pytest.mark.parametrize(
    ("cut", "speeds", "verdict"),
    [
        pytest.param(Cut(5000, 0.6, teeth=4), RUN_UP, "stable", id="stable run-up"),
        pytest.param(Cut(5000, 0.6, teeth=4), OVERRIDE, "stable", id="stable override"),
        pytest.param(Cut(6000, 4.5, teeth=4), RUN_UP, "chatter", id="unstable run-up"),
        pytest.param(Cut(2200, 0.5), FACING, "stable", id="stable facing"),
        pytest.param(Cut(2200, 2.8), FACING, "chatter", id="unstable facing"),
    ],
)
def test_changing_speed_is_tracked(cut, speeds, verdict):
    result = machinear.chatter(simulate_cut(cut, speeds), rate_hz=16_000, rpm=cut.rpm, teeth=cut.teeth)

    sampled_rpm = cut.rpm * np.linspace(min(speeds), max(speeds), 4)
    assert {growth(replace(cut, rpm=rpm)) < 1 for rpm in sampled_rpm} == {verdict == "stable"}
    assert result.verdict == verdict
    if verdict == "stable":
        assert result.rpm_range == pytest.approx([cut.rpm, cut.rpm * speeds[-1]], rel=0.03)


def test_final_speed_of_run_up_may_be_stated():
    result = machinear.chatter(simulate_cut(Cut(5000, 0.6, teeth=4), RUN_UP), rate_hz=16_000, rpm=6400, teeth=4)

    assert result.verdict == "stable"


@pytest.mark.parametrize("has_controller", [False, True], ids=["no controller", "late controller"])
def test_live_override_into_chatter_is_detected(has_controller):
    samples = simulate_cut(Cut(5250, 3, teeth=4), OVERRIDE)
    stream = ChatterStream(16_000, rpm=5250, teeth=4)

    rows = []
    for start in range(0, len(samples), 1600):
        reported_rpm = 5250 if start < 2.4 * 16_000 else 6000
        stream.context = Context(reported_rpm if has_controller else None)
        rows += stream.push(samples[start : start + 1600])

    assert growth(Cut(5250, 3, teeth=4)) < 1 < growth(Cut(6000, 3, teeth=4))
    assert {row["label"] for row in rows if 1 < row["end"] < 1.8} == {"stable"}
    assert {row["label"] for row in rows if row["end"] > 3.3} == {"chatter"}


@pytest.mark.parametrize(("depth_mm", "verdict"), [(0.5, "stable"), (2.8, "chatter")])
@pytest.mark.parametrize(
    "options", [["--tacho", 1, "--report", "cut.html"], ["--context", "log.csv", "--channel", 2]], ids=["tacho", "log"]
)
def test_tachometer_or_log_gives_speed(cli, tmp_path, options, depth_mm, verdict):
    rpm = 2200 * np.interp(np.arange(SAMPLE_COUNT), np.linspace(0, SAMPLE_COUNT, 21), FACING)
    pulses = 0.5 * (np.cumsum(rpm / 60 / 16_000) % 1 < 0.2)
    encode("cut.wav", Audio(np.c_[pulses, simulate_cut(Cut(2200, depth_mm), FACING)], 16_000))
    (tmp_path / "log.csv").write_text("time,rpm\n" + "".join(f"{n / 5},{2200 * s:.0f}\n" for n, s in enumerate(FACING)))

    result = json.loads(cli("chatter", "cut.wav", "--teeth", 1, "--json", *options).out)

    assert result["verdict"] == verdict
    assert result["rpm"] == pytest.approx(np.median(rpm), rel=0.005)


@pytest.fixture
def table_with_missing_speed(cli, tmp_path):
    for rpm in (5250, 6000):
        encode(f"{rpm}.wav", cutting_sound(Cut(rpm, 3, teeth=4), 2))
    (tmp_path / "t.csv").write_text("path,rpm\n5250.wav,5250\n6000.wav,\n")
    return "t.csv"


def test_rpm_option_applies_only_to_rows_without_speed(cli, table_with_missing_speed):
    results = json.loads(cli("chatter", table_with_missing_speed, "--teeth", 4, "--json", "--rpm", 6000).out)

    assert [(result["verdict"], result["rpm"]) for result in results] == [("stable", 5250), ("chatter", 6000)]


def test_row_without_speed_is_reported(cli, table_with_missing_speed):
    outcome = cli("chatter", table_with_missing_speed, "--teeth", 4, "--json")

    assert outcome.code == 1
    assert len(json.loads(outcome.out)) == 1
    assert "6000.wav is not known" in outcome.err


def test_tachometer_that_becomes_noise_gives_unsure(cli):
    pulses = 0.5 * (np.arange(SAMPLE_COUNT) * 5000 / 60 / 16_000 % 1 < 0.2)
    pulses[24_000:] = np.random.default_rng(0).uniform(0, 0.5, len(pulses) - 24_000)
    encode("cut.wav", Audio(np.c_[simulate_cut(Cut(5000, 0.6, teeth=4), (1,)), pulses], 16_000))

    result = json.loads(cli("chatter", "cut.wav", "--teeth", 4, "--tacho", 2, "--json").out)

    assert result["verdict"] == "unsure"
    assert "tachometer" in result["reason"]


def test_spindle_logged_as_stopped_is_refused(cli, tmp_path):
    encode("cut.wav", Audio(simulate_cut(Cut(2200, 0.5), FACING), 16_000))
    (tmp_path / "log.csv").write_text("time,rpm\n" + "".join(f"{s},0\n" for s in range(6)))

    outcome = cli("chatter", "cut.wav", "--teeth", 1, "--context", "log.csv")

    assert outcome.code == 2
    assert "is stopped" in outcome.err


@pytest.mark.parametrize("change", [0.3, -0.23])
@pytest.mark.parametrize(("verdict", "rpm"), [("chatter", 1656), ("stable", 4489)])
def test_real_cut_keeps_verdict_when_warped_to_changing_speed(data, verdict, rpm, change):
    samples = machinear.read(data / "milling" / f"{verdict}.flac").samples
    progress = np.linspace(0, 1, len(samples))
    warped = np.interp((progress + change / 2 * progress**2) / (1 + change / 2), progress, samples)

    assert machinear.chatter(warped, rate_hz=48_000, rpm=rpm, teeth=6).verdict == verdict
