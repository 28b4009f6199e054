"""The sources of `bearing`'s speed, its order tracking, and its pooling of snapshots."""

import json

import numpy as np
import pytest

import machinear
from machinear.core import Audio, InputError
from machinear.io.recordings import encode
from machinear.simulate.bearing import ORDERS, bearing_sound

ORDERS_TEXT = "inner=5.4152,outer=3.5848,ball=4.7135"


def simulate_revolutions(first_rpm, last_rpm, duration_s):
    return np.cumsum(np.linspace(first_rpm, last_rpm, 16_000 * duration_s)) / 60 / 16_000


def simulate_impacts(first_rpm, last_rpm, duration_s=6, order=ORDERS["outer"]):
    """Return impacts in noise, without any line of the shaft."""
    impulses = np.diff((simulate_revolutions(first_rpm, last_rpm, duration_s) * order).astype(int), prepend=0)
    response = np.convolve(impulses, np.exp(-np.arange(99) / 12) * np.sin(1.9 * np.arange(99)))[: len(impulses)]
    return 0.1 * response + np.random.default_rng(0).normal(0, 0.01, len(impulses))


def simulate_snapshots(fault, count=60, rpm=1800):
    samples = bearing_sound(fault, rpm=rpm, duration_s=0.13 * count).samples
    return [Audio(part[:1600], 16_000) for part in samples.reshape(count, -1)]


@pytest.mark.parametrize(
    ("stated_rpm", "run_up"), [(1570, 0.3), (1800, -0.23), (2030, 0.3)], ids=["start", "middle of run-down", "end"]
)
@pytest.mark.parametrize("fault", [*ORDERS, "none"])
def test_run_up_is_tracked_from_any_speed_in_its_range(fault, stated_rpm, run_up):
    audio = bearing_sound(fault, run_up=run_up, duration_s=4, seed=stated_rpm)

    result = machinear.bearing(audio, rpm=stated_rpm, orders=ORDERS)

    assert result.fault == fault
    assert result.rpm_range == pytest.approx([1565, 2035], rel=0.01)


def test_run_up_without_shaft_lines_asks_for_tachometer():
    # The ball's rate at the mean speed equals the inner race's rate at the stated speed.
    result = machinear.bearing(simulate_impacts(1565, 2035, order=4.7135), rate_hz=16_000, rpm=1565, orders=ORDERS)

    assert result.fault == "none"
    assert "--tacho" in result.reason


def test_unconfirmed_speed_is_stated_in_reason():
    result = machinear.bearing(simulate_impacts(1750, 1750), rate_hz=16_000, rpm=1750, orders=ORDERS)

    assert result.heard_rpm is None
    assert "does not confirm the speed" in result.reason


@pytest.mark.parametrize(("mains_hz", "stated_rpm"), [(50, 1500), (50, 3000), (60, 1800)])
def test_mains_hum_does_not_confirm_synchronous_speed(mains_hz, stated_rpm):
    samples = bearing_sound("inner", rpm=0.955 * stated_rpm).samples
    phases = 2 * np.pi * mains_hz * np.arange(len(samples)) / 16_000
    hum = sum(0.1 * np.sin(harmonic * phases) for harmonic in range(1, 7))

    result = machinear.bearing(samples + hum, rate_hz=16_000, rpm=stated_rpm, orders=ORDERS)

    assert result.fault == "inner"
    assert result.heard_rpm == pytest.approx(0.955 * stated_rpm, rel=0.002)


def test_tachometer_tracks_start_from_rest(cli):
    pulses = 0.5 * (simulate_revolutions(0, 3000, 10) % 1 < 0.2)
    encode("start.wav", Audio(np.c_[pulses, simulate_impacts(0, 3000, 10)], 16_000))

    outcome = cli("bearing", "start.wav", "--tacho", 1, "--orders", ORDERS_TEXT, "--json")

    assert json.loads(outcome.out)["fault"] == "outer"


def test_controller_log_gives_speed(cli, tmp_path):
    encode("up.wav", Audio(simulate_impacts(1200, 1800), 16_000))
    (tmp_path / "log.csv").write_text("time,rpm\n" + "".join(f"{s},{1200 + 100 * s}\n" for s in range(7)))

    outcome = cli("bearing", "up.wav", "--context", "log.csv", "--orders", ORDERS_TEXT, "--json")

    assert json.loads(outcome.out)["fault"] == "outer"


@pytest.fixture
def dead_tachometer_arguments(cli):
    encode("a.wav", Audio(np.c_[bearing_sound("inner").samples, np.zeros(80_000)], 16_000))
    return ["bearing", "a.wav", "--tacho", 2, "--orders", ORDERS_TEXT]


def test_dead_tachometer_without_stated_speed_is_refused(cli, dead_tachometer_arguments):
    outcome = cli(*dead_tachometer_arguments)

    assert outcome.code == 2
    assert "is not known" in outcome.err


def test_dead_tachometer_falls_back_to_stated_speed(cli, dead_tachometer_arguments):
    outcome = cli(*dead_tachometer_arguments, "--rpm", 1800)

    assert "inner race fault" in outcome.out
    assert "no regular pulses" in outcome.err


@pytest.fixture
def table_with_missing_speed(cli, tmp_path):
    for name, rpm in {"a": 1190, "b": 1800}.items():
        encode(f"{name}.wav", Audio(simulate_impacts(rpm, rpm, order=ORDERS["inner"]), 16_000))
    (tmp_path / "t.csv").write_text("path,rpm\na.wav,1190\nb.wav,\n")
    return "t.csv"


def test_rpm_option_applies_only_to_rows_without_speed(cli, table_with_missing_speed):
    results = json.loads(cli("bearing", table_with_missing_speed, "--orders", ORDERS_TEXT, "--json", "--rpm", 1800).out)

    assert [(result["fault"], result["rpm"]) for result in results] == [("inner", 1190), ("inner", 1800)]


def test_row_without_speed_is_reported(cli, table_with_missing_speed):
    outcome = cli("bearing", table_with_missing_speed, "--orders", ORDERS_TEXT, "--json")

    assert outcome.code == 1
    assert len(json.loads(outcome.out)) == 1
    assert "b.wav is not known" in outcome.err


@pytest.mark.parametrize(("fault", "stated_rpm"), [("ball", 1567), ("outer", 1369), ("inner", 2068), ("none", 2350)])
def test_shaft_at_other_speed_is_analysed_at_that_speed(fault, stated_rpm):
    result = machinear.bearing(bearing_sound(fault), rpm=stated_rpm, orders=ORDERS)

    assert result.fault == fault
    assert result.heard_rpm == pytest.approx(1800, rel=0.002)
    assert f"not at the stated {stated_rpm}" in result.reason


def test_fixed_rate_impacts_during_run_up_are_not_a_fault():
    samples = bearing_sound(run_up=0.3).samples + simulate_impacts(1800, 1800, 5)

    assert machinear.bearing(samples, rate_hz=16_000, rpm=1800, orders=ORDERS).fault == "none"


@pytest.mark.parametrize("options", [[], ["--pool"]], ids=["separate", "pooled"])
@pytest.mark.parametrize(("follows_speed", "fault"), [(False, "none"), (True, "outer")], ids=["fixed", "following"])
def test_impacts_are_a_fault_only_if_they_follow_speed_between_recordings(cli, tmp_path, options, follows_speed, fault):
    for rpm in (1800, 1500):
        impact_rpm = rpm if follows_speed else 1800
        encode(
            f"{rpm}.wav", Audio(bearing_sound(rpm=rpm).samples + simulate_impacts(impact_rpm, impact_rpm, 5), 16_000)
        )
    (tmp_path / "t.csv").write_text("path,rpm\n1800.wav,1800\n1500.wav,1500\n")

    results = json.loads(cli("bearing", "t.csv", "--orders", ORDERS_TEXT, "--json", *options).out)

    assert {result["fault"] for result in results} == {fault}
    assert ("at 1500 rpm too" in results[0]["reason"]) != follows_speed


def test_other_machines_run_up_does_not_hide_fault():
    samples = bearing_sound("outer", severity=2).samples + bearing_sound(rpm=1400, run_up=0.3, seed=1).samples

    assert machinear.bearing(samples, rate_hz=16_000, rpm=1800, orders=ORDERS).fault == "outer"


@pytest.mark.parametrize("fault", ["inner", "outer", "ball", "none"])
def test_snapshots_of_three_revolutions_are_pooled(fault):
    result = machinear.bearing(simulate_snapshots(fault), rpm=1785, orders=ORDERS)

    assert result.fault == fault
    assert result.clips == 60
    assert result.duration_s == pytest.approx(6)


def test_too_few_snapshots_are_refused():
    with pytest.raises(InputError, match=r"5 snapshots contain 15\.0 shaft revolutions"):
        machinear.bearing(simulate_snapshots("outer", 5), rpm=1800, orders=ORDERS)


def test_command_pools_snapshots_by_group_at_row_speeds(cli):
    rows = []
    for group, fault, rpm in (("pump", "outer", 1500), ("pump", "outer", 1900), ("fan", "none", 1800)):
        path = f"{rpm}.wav"
        encode(path, Audio(np.concatenate([audio.samples for audio in simulate_snapshots(fault, 30, rpm)]), 16_000))
        rows += [{"path": path, "start": n / 10, "end": (n + 1) / 10, "group": group, "rpm": rpm} for n in range(30)]
    machinear.write_table(rows, "t.csv")

    outcome = cli("bearing", "t.csv", "--orders", ORDERS_TEXT, "-o", "out.csv", "--report", "out.html")

    assert "pump, 60 snapshots: outer race fault" in outcome.out
    assert [row["label"] for row in machinear.read_table("out.csv")] == 60 * ["outer"] + 30 * ["none"]


@pytest.mark.parametrize(
    ("damaged_indices", "fault", "analysed_count"),
    [((), "none", 10), (range(22), "outer", 10), (range(8, 16), "outer", 22)],
    ids=["healthy", "damaged", "partly damaged"],
)
def test_all_pieces_are_analysed_only_if_probes_disagree(damaged_indices, fault, analysed_count):
    healthy, damaged = (bearing_sound(name, rpm=6000, duration_s=2.56).samples for name in ("none", "outer"))
    samples = np.concatenate([damaged if index in damaged_indices else healthy for index in range(22)])

    result = machinear.bearing(samples, rate_hz=16_000, rpm=6000, orders=ORDERS)

    assert result.fault == fault
    assert sum(result.stretches.values()) == analysed_count


def test_fault_in_last_pieces_is_named():
    healthy, damaged = (bearing_sound(fault, duration_s=8.54, rate_hz=6000).samples for fault in ("none", "outer"))

    result = machinear.bearing(np.concatenate(6 * [healthy] + 2 * [damaged]), rate_hz=6000, rpm=1800, orders=ORDERS)

    assert result.fault == "outer"
    assert "towards the end" in result.reason
    assert len(repr(result)) < 100


def test_real_records_keep_fault_when_warped_to_run_up(data):
    progress = np.linspace(0, 1, 60_000)
    positions = 60_000 * (progress + 0.15 * progress**2) / 1.15
    pairs = []
    for row in machinear.read_table(data / "clips" / "bearing" / "records.csv")[12::3]:
        audio = machinear.read(row["path"])
        warped = np.interp(positions, np.arange(len(audio.samples)), audio.samples)
        result = machinear.bearing(warped, rate_hz=audio.rate_hz, rpm=row["rpm"] / 1.15, orders=ORDERS_TEXT)
        pairs.append((row["label"], result.fault))

    assert all(fault in (expected, "none") for expected, fault in pairs)
    assert np.mean([expected == fault for expected, fault in pairs]) >= 0.6


def test_real_bearing_has_fault_only_at_end_of_life(data):
    rows = machinear.read_table(data / "lives" / "Bearing1_3.csv")
    settings = {"rpm": 1800, "geometry": "balls=13,ball_diameter=3.5,pitch_diameter=25.6"}

    assert machinear.bearing(rows[:85], **settings).fault == "none"
    assert machinear.bearing(rows[-85:], **settings).fault != "none"
