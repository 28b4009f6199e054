import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import machinear
from machinear import Audio, InputError, InputWarning
from machinear.analysis.wear.background import ROOM_CHANGED, MachineTracker, deserialize_tracker, serialize_tracker
from machinear.analysis.wear.baseline import compute_band_edges_hz, measure_sound
from machinear.analysis.wear.tracking import WearTracker
from machinear.io.recordings import encode
from machinear.simulate.bay import robot_bay
from machinear.simulate.bearing import ORDERS, bearing_sound
from machinear.simulate.motor import motor

RATE_HZ = 8000
ROW_S = 0.25
START = datetime(2025, 3, 1, tzinfo=UTC)


def make_noise(gains_db, seed=0, tilt=1.0):
    """One row of noise for each gain, joined. As with wear, high frequencies gain more: 1.5 times at the top."""
    spectra = np.fft.rfft(np.random.default_rng(seed).normal(0, 0.01, (len(gains_db), round(ROW_S * RATE_HZ))))
    positions = np.log1p(np.linspace(0, RATE_HZ / 2, spectra.shape[1]) / 229)
    tilted = np.array(gains_db)[:, None] * (
        1 + tilt * (positions / positions[-1] - 0.5) * (np.array(gains_db)[:, None] > 0)
    )
    return np.fft.irfft(spectra * 10 ** (tilted / 20)).ravel()


def run_trend(samples, **options):
    return machinear.trend(Audio(samples, RATE_HZ), every_s=ROW_S, **{"baseline": 40} | options)


def get_statuses(result):
    return [row["status"] for row in result.rows]


def make_hourly_rows(path, gains_db, **columns):
    encode(path, Audio(make_noise(gains_db), RATE_HZ))
    return [
        {"path": path, "start": n * ROW_S, "end": (n + 1) * ROW_S, "time": (START + timedelta(hours=n)).isoformat()}
        | {name: values[n] for name, values in columns.items()}
        for n in range(len(gains_db))
    ]


@given(st.integers(100, 5000))
def test_tone_level_matches_analytic_value_for_any_block_size(size):
    tone = (0.2 * np.sin(2 * np.pi * 2000 * np.arange(9000) / RATE_HZ) + 0.1).astype(np.float32)
    sound = measure_sound(np.split(tone, range(size, len(tone), size)), RATE_HZ)
    band = np.searchsorted(compute_band_edges_hz(RATE_HZ), 2000) - 1
    assert [sound.bands_db[band], sound.level_db] == pytest.approx([10 * np.log10(0.02)] * 2, abs=0.05)


def test_sustained_rise_alarms_within_five_rows_with_onset_time(tmp_path):
    result = machinear.trend(make_hourly_rows(tmp_path / "a.wav", [0] * 70 + [8] * 30), baseline="2d")
    assert set(get_statuses(result)[:70]) == {"ok"}
    assert set(get_statuses(result)[74:]) == {"alarm"}
    [series] = result.series
    assert series.baseline_rows == 48
    assert series.latest.since == (START + timedelta(hours=70)).timestamp()
    assert series.latest.change.startswith(("+8 dB across the spectrum", "+9 dB across the spectrum"))
    assert max(row["score"] for row in result.rows[:70]) < 0.5
    assert [row["score"] for row in result.rows[72:]] == pytest.approx([8] * 28, abs=1)
    assert len(repr(result)) < 80


def test_running_in_and_transient_noise_raise_no_alarm():
    running_in = 8 * np.exp(-np.arange(200) / 40)
    running_in[[80, 81, 82, 120, 150, 152]] += 20
    result = run_trend(make_noise(running_in))
    assert set(get_statuses(result)) == {"ok"}
    assert max(row["score"] for row in result.rows[:80] + result.rows[160:]) < 1


def test_alarm_clears_after_repair():
    statuses = get_statuses(run_trend(make_noise([0] * 50 + [10] * 20 + [0] * 20)))
    assert (statuses[69], statuses[-1]) == ("alarm", "ok")


@pytest.mark.parametrize(("amplitude", "status"), [(0.02, "watch"), (0.2, "alarm")], ids=["faint", "loud"])
def test_new_tone_is_watch_until_it_dominates_the_level(amplitude, status):
    samples = make_noise([0] * 80)
    samples[100_000:] += amplitude * np.sin(2 * np.pi * 3100 * np.arange(60_000) / RATE_HZ)
    last = run_trend(samples).rows[-1]
    assert last["status"] == status
    assert "3.1" in last["change"]


def test_rows_after_baseline_are_causal():
    samples = make_noise(np.r_[np.zeros(50), np.linspace(0, 12, 50)])
    assert run_trend(samples[: 80 * 2000]).rows == run_trend(samples).rows[:80]


def test_each_condition_has_a_baseline_and_row_order_is_preserved(tmp_path):
    speeds = [1500] * 60 + ["3000", "3000.0"] * 30
    rows = make_hourly_rows(tmp_path / "a.wav", [0] * 60 + [12] * 60, Speed=speeds)[::-1]
    assert "alarm" in get_statuses(machinear.trend(rows))
    result = machinear.trend(rows, by="speed")
    assert set(get_statuses(result)) == {"ok"}
    assert [series.name for series in result.series] == ["Speed 1500", "Speed 3000"]
    assert [(row["start"], row["Speed"]) for row in result.rows] == [(row["start"], row["Speed"]) for row in rows]


def test_gaps_in_steady_running_do_not_cancel_a_rise(tmp_path):
    rows = make_hourly_rows(tmp_path / "a.wav", [0] * 120 + [10] * 60, label=["fan"] * 180)[::2]
    assert machinear.trend(rows).rows[-1]["status"] == "alarm"


def test_dead_input_is_watch_and_excluded_from_baseline():
    with pytest.warns(InputWarning, match="30 of 100 rows are silent"):
        statuses = get_statuses(run_trend(make_noise([-200] * 25 + [0] * 70 + [-200] * 5)))
    assert statuses == ["watch"] * 25 + ["ok"] * 70 + ["watch"] * 5


def test_wear_within_baseline_warns():
    with pytest.warns(InputWarning, match="may hold wear"):
        run_trend(make_noise([0] * 30 + [9] * 30))


def test_serialized_state_resumes_identically():
    sounds = [
        measure_sound([row], RATE_HZ) for row in make_noise([0] * 30 + [8] * 15).astype(np.float32).reshape(45, -1)
    ]
    steady = MachineTracker(WearTracker(10))
    restored = MachineTracker(WearTracker(10))
    for n, sound in enumerate(sounds):
        restored = deserialize_tracker(json.loads(json.dumps(serialize_tracker(restored), allow_nan=False)))
        results = steady.process_row("y", sound, n, 20, rpm=1000 + 100 * (n % 2))
        assert restored.process_row("y", sound, n, 20, rpm=1000 + 100 * (n % 2)) == results
    assert results[0].status == "alarm"


@pytest.fixture(scope="module")
def bay(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bay")

    def record_day(number, wear=None, gain=1):
        scene = robot_bay(100, seed=number, wear=wear)
        path = directory / f"bay_2025030{number}_080000.wav"
        encode(path, Audio(scene.audio.samples * gain, scene.audio.rate_hz))
        return [{"path": path, "start": m.start_s, "end": m.end_s, "label": m.label} for m in scene.moves]

    return {
        "arm": record_day(5, {"x": 0.6}) + record_day(6, {"x": 0.6}),
        "healthy": record_day(1) + record_day(2),
        "worn": record_day(3, {"y": 0.6}),
        "louder": record_day(4, gain=2.5),
    }


def test_worn_axis_alarms_and_healthy_axis_does_not(bay):
    result = machinear.trend(bay["healthy"] + bay["worn"], baseline="1d")
    alarms = [row for row in result.rows if row["status"] == "alarm"]
    assert {(row["label"], row["time"][:10]) for row in alarms} == {("y", "2025-03-03")}
    assert result.room_since is None
    assert (datetime.fromisoformat(alarms[0]["time"]) - datetime(2025, 3, 3, 8).astimezone()).total_seconds() == (
        pytest.approx(alarms[0]["start"], abs=0.002)
    )


def test_microphone_change_is_reported_without_alarm(bay):
    result = machinear.trend(bay["healthy"] + bay["louder"], baseline="1d")
    assert "alarm" not in get_statuses(result)
    assert result.rows[-1]["change"] == ROOM_CHANGED
    assert result.format_time(result.room_since)[:10] in ("2025-03-02", "2025-03-04")


def test_cli_orders_directory_by_filename_times(cli, tmp_path):
    (tmp_path / "pump").mkdir()
    for day in range(1, 29):
        name = f"pump/{'ab'[day % 2]}_2025-02-{day:02}_06-00-00.wav"
        encode(name, Audio(make_noise([10 * (day > 20)] * 2, day), RATE_HZ))
    process = cli("trend", "pump", "--baseline", "14d", "-o", "out.csv", "--report", "out.html")
    assert process.code == 0
    assert "alarm" in process.out
    assert "2025-02-21 06:00:00" in process.out
    assert len(machinear.read_table("out.csv")) == 28
    assert "has changed since 2025-02-21" in (tmp_path / "out.html").read_text()
    encode("pump/extra.wav", Audio(make_noise([0]), RATE_HZ))
    assert "extra.wav has no time" in cli("trend", "pump").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"baseline": "soon"}, "baseline cannot be 'soon'"),
        ({"baseline": "100%"}, "baseline cannot be"),
        ({"baseline": "7d"}, "Nothing is left to judge"),
        ({"by": "load"}, "no column 'load'"),
    ],
    ids=["text", "all-rows-as-fraction", "all-rows-as-time", "missing-column"],
)
def test_invalid_options_name_the_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        run_trend(make_noise([0] * 50), **options)


def test_real_bearing_alarms_late_in_life_before_failure(data):
    result = machinear.trend(data / "lives" / "Bearing3_3.csv")
    levels, scores = (np.array([row[key] for row in result.rows]) for key in ("level_db", "score"))
    # Its level is lowest at about row 300, and climbs 9 dB from there.
    assert 300 < get_statuses(result).index("alarm") <= np.argmax(levels > np.median(levels[:86]) + 6) + 5
    assert 295 <= np.searchsorted(result.series[0].times, result.series[0].latest.since) <= 320
    assert scores[-3:].min() > 5 * scores[200:240].max()


def test_cluster_outliers_form_no_series(tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.01, (60, 4000))
    sound[31::2] *= 10
    encode(tmp_path / "a.wav", machinear.Audio(sound.ravel(), 8000))
    clusters = ["kind-1", "outlier"] * 30
    rows = [
        {"path": tmp_path / "a.wav", "start": n / 2, "end": (n + 1) / 2, "cluster": c} for n, c in enumerate(clusters)
    ]

    result = machinear.trend(rows)

    assert [series.name for series in result.series] == ["cluster kind-1"]
    assert [row["status"] for row in result.rows] == ["ok", "watch"] * 30


@pytest.mark.parametrize(
    ("step_db", "into_row"),
    [(6, 0), (6, 0.7), (-6, 0.3), (15, 0.9)],
    ids=["between-rows", "within-row", "fall", "large"],
)
def test_flat_gain_step_names_microphone_and_later_wear_alarms(step_db, into_row):
    samples = make_noise([0] * 90 + [8] * 20)
    samples[round((60 + into_row) * 2000) :] *= 10 ** (step_db / 20)
    result = run_trend(samples)
    assert get_statuses(result)[:60] == ["ok"] * 60
    assert "alarm" not in get_statuses(result)[:90]
    assert {(row["status"], "microphone" in row["change"]) for row in result.rows[66:90]} == {("watch", True)}
    assert f"{step_db:+} dB" in result.rows[80]["change"]
    assert max(row["score"] for row in result.rows[:90]) < 1
    assert (result.rows[-1]["status"], result.rows[-1]["score"]) == ("alarm", pytest.approx(8, abs=1.5))


def test_restored_gain_clears_the_watch():
    assert get_statuses(run_trend(make_noise([0] * 50 + [6] * 20 + [0] * 20, tilt=0)))[-12:] == ["ok"] * 12


def test_slow_flat_rise_is_wear():
    assert get_statuses(run_trend(make_noise(np.r_[np.zeros(50), np.linspace(0, 8, 30)], tilt=0)))[-1] == "alarm"


def test_climb_is_dated_from_its_onset():
    result = run_trend(make_noise(np.r_[np.zeros(150), np.linspace(0, 5, 150)]))
    assert get_statuses(result).index("alarm") > 200
    assert 150 <= result.series[0].latest.since / ROW_S <= 195


def make_motor_rows(faults, rpms, states=None, directory=None):
    """One row for each second of a simulated motor."""
    sounds = [motor(f, 1, rate_hz=16_000, rpm=r, severity=2, seed=n) for n, (f, r) in enumerate(zip(faults, rpms))]
    # A fan's noise grows with the fifth power of its speed.
    samples = np.concatenate([sound.samples * (rpm / 1500) ** 2.5 for sound, rpm in zip(sounds, rpms)])
    encode(directory / "motor.wav", Audio(samples, 16_000))
    return [
        {"path": directory / "motor.wav", "start": n, "end": n + 1, "rpm": rpm}
        | ({"state": states[n]} if states else {})
        for n, rpm in enumerate(rpms)
    ]


def test_knocking_band_alarms_at_unchanged_level(tmp_path):
    rows = machinear.trend(
        make_motor_rows(["healthy"] * 25 + ["bearing"] * 10, [1480] * 35, directory=tmp_path), baseline=20
    ).rows
    assert rows[-1]["level_db"] < rows[0]["level_db"] + 1.5
    assert [row["status"] for row in rows[:25] + rows[-3:]] == ["ok"] * 25 + ["alarm"] * 3
    assert "knocking" in rows[-1]["change"]


def test_interpolated_speeds_are_assessed_and_extrapolated_speeds_are_unknown(tmp_path):
    rpms = [1000, 1400, 1800] * 8 + [1200] * 10 + [1600] * 10 + [1880] * 8 + [2600] * 3 + [1600] * 10
    rows = make_motor_rows(["healthy"] * 55 + ["bearing"] * 10, rpms, directory=tmp_path)
    with pytest.warns(InputWarning, match="3 of 65 rows cannot be judged"):
        result = machinear.trend(rows, baseline=24)
    assert get_statuses(result)[:55] == ["ok"] * 52 + ["unknown"] * 3
    assert result.rows[52]["change"] == "new speed: 2600 rpm; the baseline has 1000 to 1800 rpm"
    assert result.rows[52]["score"] is None
    assert result.rows[-1]["status"] == "alarm"
    assert "alarm" in get_statuses(machinear.trend([row | {"rpm": None} for row in rows[:52]], baseline=8))


def test_baseline_fits_speeds_that_never_repeat(tmp_path):
    rpms = np.random.default_rng(0).uniform(1000, 1800, 70).round().tolist()
    result = machinear.trend(
        make_motor_rows(["healthy"] * 60 + ["bearing"] * 10, rpms, directory=tmp_path), baseline=30
    )
    assert set(get_statuses(result)[:60]) == {"ok"}
    assert result.rows[-1]["status"] == "alarm"


def test_states_have_separate_baselines_and_new_state_is_unknown(tmp_path):
    states = ["idle", "Cutting"] * 20 + ["cutting"] * 20 + ["flushing"] * 10 + [""] * 2 + ["off"] * 2
    gains = [{"idle": 0, "off": -200}.get(state, 12) for state in states]
    rows = make_hourly_rows(tmp_path / "a.wav", gains, state=states, rpm=[None] * 72 + [0] * 2)
    with pytest.warns(InputWarning, match="--by state"):
        result = machinear.trend(rows, baseline=30)
    assert get_statuses(result) == ["ok"] * 60 + ["unknown"] * 14
    assert [result.rows[n]["change"].partition(";")[0] for n in (60, 70, 72)] == [
        "new state: flushing", "its state is not known", "stopped",
    ]  # fmt: skip
    assert {line["series"]: line["status"] for line in result.summary()}["state flushing"] == "unknown"


@pytest.mark.parametrize(
    ("healthy", "faulty"),
    [("OK", "NOK"), ("no fault", "bearing"), ("Fan", "fan")],
    ids=["verdicts", "late-label", "case"],
)
def test_verdict_label_gets_no_separate_baseline(tmp_path, healthy, faulty):
    rows = make_hourly_rows(tmp_path / "a.wav", [0] * 50 + [8] * 50, label=[healthy] * 50 + [faulty] * 50)
    assert machinear.trend(rows[::-1]).rows[0]["status"] == "alarm"


def test_recordings_with_one_date_are_ordered_as_given(tmp_path):
    for take, gain_db in enumerate([0, 0, 0, 8], 1):
        encode(tmp_path / f"pump_2025-03-31_take{take}.wav", Audio(make_noise([gain_db] * 12, take), RATE_HZ))
    statuses = get_statuses(machinear.trend(tmp_path, every_s=ROW_S, baseline=20))
    assert statuses[:36] + statuses[-6:] == ["ok"] * 36 + ["alarm"] * 6


def test_context_log_supplies_row_states(cli):
    states = ["idle"] * 4 + ["cutting"] * 4
    gains_db = [12 * (state == "cutting") for state in states] * 10 + [12] * 20 + [8] * 12
    encode("mill_20250331_140000.wav", Audio(make_noise(gains_db), RATE_HZ))
    logged = (states * 10 + ["cutting"] * 20 + ["idle"] * 12)[::4]
    lines = [f"31.03.2025 14:00:{second:02};{state}" for second, state in enumerate(logged)]
    Path("log.csv").write_text("\n".join(["Timestamp;Machine state", *lines]))
    process = cli(
        "trend", "mill_20250331_140000.wav", "--every", ROW_S, "--baseline", 60, "--context", "log.csv", "--json"
    )
    rows = json.loads(process.out)
    assert {row["status"] for row in rows[:100]} == {"ok"}
    assert (rows[-1]["series"], rows[-1]["status"]) == ("state idle", "alarm")


def test_series_ending_in_silence_is_watch():
    with pytest.warns(InputWarning, match="silent"):
        [line] = run_trend(make_noise([0] * 60 + [-200] * 5)).summary()
    assert (line["status"], line["change"]) == ("watch", "dead input")


@pytest.mark.parametrize(("part", "part_name"), [("outer", "outer race"), ("inner", "inner race")])
def test_defect_lines_name_the_damaged_part(part, part_name):
    healthy, worn = (bearing_sound(fault, duration_s=30, severity=1.2).samples for fault in ("none", part))
    sound = Audio(np.r_[healthy, worn[: 12 * 16_000]], 16_000)
    rows = machinear.trend(sound, baseline=20, every_s=1, rpm=1800, orders=ORDERS).rows
    assert [row["status"] for row in rows[:30] + rows[-3:]] == ["ok"] * 30 + ["alarm"] * 3
    assert rows[-1]["change"].startswith(f"{part_name} lines +")
    assert max(ORDERS, key=lambda name: rows[-1][f"{name}_db"] - rows[0][f"{name}_db"]) == part
    with pytest.raises(InputError, match="need the shaft's speed"):
        machinear.trend(sound, every_s=1, orders=ORDERS)


def test_two_decibel_rise_in_one_band_of_a_move_alarms(bay):
    result = machinear.trend(bay["healthy"] + bay["arm"], baseline="1d")
    alarms = [row for row in result.rows if row["status"] == "alarm"]
    assert {row["label"] for row in alarms} == {"x"}
    assert alarms[0]["time"] >= "2025-03-05"
    assert [series.latest.status for series in result.series] == ["alarm", "ok"]
    assert 1 < result.series[0].latest.score < 3
    assert "kHz" in result.series[0].latest.change


def test_version_0_1_state_migrates():
    """It had heard 40 rows of 'steady', 40 of 'worn' (8 dB louder from the 30th) and 12 of the 20 of 'learning'."""
    old = json.loads((Path(__file__).parent / "wear_state_0.1.json").read_text())["machine"]

    def track_series(name, gains_db):
        machine = deserialize_tracker(old)
        rows = make_noise(gains_db).astype(np.float32).reshape(len(gains_db), -1)
        return [
            wear_result
            for n, row in enumerate(rows, 40)
            for wear_result in machine.process_row(name, measure_sound([row], RATE_HZ), n, 20)
        ]

    assert (
        deserialize_tracker(old).series["steady"].fitted_baseline.centre.tolist() == old["series"]["steady"]["centre"]
    )
    assert [wear_result.status for wear_result in track_series("steady", [0] * 10 + [8] * 10)][6::10] == ["ok", "alarm"]
    assert {(wear_result.status, wear_result.since) for wear_result in track_series("worn", [8] * 5)} == {("alarm", 30)}
    assert [wear_result.status for wear_result in track_series("learning", [0] * 8)] == ["ok"] * 20


@pytest.mark.parametrize("form", ["p_{:%d-%m-%Y}.wav", "p_{:%m-%d-%Y}.wav", "p {:%d %b %Y}.wav", "{:%d.%m.%Y}/p.wav"])
def test_onset_date_is_independent_of_filename_date_format(tmp_path, form):
    for day in range(30):
        path = tmp_path / form.format(datetime(2025, 4, 10) + timedelta(days=day))
        path.parent.mkdir(exist_ok=True)
        encode(path, Audio(make_noise([10 * (day > 20)], day), RATE_HZ))
    [line] = machinear.trend(tmp_path, baseline="12d").summary()
    assert (line["status"], line["since"]) == ("alarm", "2025-05-01 00:00:00")


def test_series_ending_in_large_leap_is_watch():
    [line] = run_trend(make_noise([0] * 60 + [15] * 2, tilt=2)).summary()
    assert (line["status"], line["score"] > 10) == ("watch", True)


def test_flat_step_during_alarm_counts_as_wear():
    samples = make_noise([0] * 50 + [8] * 30)
    samples[65 * 2000 :] *= 2
    last = run_trend(samples).rows[-1]
    assert (last["score"], "microphone" in last["change"]) == (pytest.approx(14, abs=1.5), False)


@pytest.mark.parametrize(
    ("rpm", "tone_hz", "status"),
    [(1500, 1500, "ok"), (1800, 1500, "watch"), (1500, 25, "watch")],
    ids=["uncovered-speed", "covered-speed", "shaft-rate"],
)
def test_tone_at_uncovered_speed_is_ignored_as_resonance(tmp_path, rpm, tone_hz, status):
    path = tmp_path / "a.wav"
    rows = make_hourly_rows(path, [0] * 70, rpm=[1200, 1800] * 20 + [rpm] * 30)
    samples = make_noise([0] * 70)
    samples[80_000:] += 0.01 * np.sin(2 * np.pi * tone_hz * np.arange(60_000) / RATE_HZ)
    encode(path, Audio(samples, RATE_HZ))
    assert machinear.trend(rows, baseline=40).rows[-1]["status"] == status


def make_varying_noise(rows):
    """Noise whose spectrum tilts one way or the other every seven rows, as the work changes."""
    spectra = np.fft.rfft(make_noise([0] * rows).reshape(rows, -1))
    positions = np.log1p(np.linspace(0, RATE_HZ / 2, spectra.shape[1]) / 229)
    slopes_db = np.resize(np.repeat([0, 9, 0, -9], 7), rows)
    return np.fft.irfft(spectra * 10 ** (slopes_db[:, None] * (positions / positions[-1] - 0.5) / 20))


@pytest.mark.parametrize("step_row", [63, 64, 70, 72])
def test_gain_step_in_varying_sound_is_watch_and_later_wear_alarms(step_row):
    rows = make_varying_noise(130)
    rows[step_row:] *= 3
    rows[100:] *= np.geomspace(1, 4, 30)[:, None]
    result = run_trend(rows.ravel(), baseline=56)
    assert "alarm" not in get_statuses(result)[:100]
    assert (result.rows[99]["status"], "microphone" in result.rows[99]["change"]) == ("watch", True)
    assert get_statuses(result)[-1] == "alarm"


@pytest.mark.parametrize("db_per_row", [0.6, 0.8, 1.2])
def test_steep_flat_climb_is_not_a_gain_step(db_per_row):
    gains_db = np.r_[np.zeros(50), np.minimum(db_per_row * np.arange(25), 12)]
    result = run_trend(make_noise(gains_db, tilt=0))
    assert (get_statuses(result)[-1], result.rows[-1]["score"]) == ("alarm", pytest.approx(12, abs=1.5))


@pytest.mark.parametrize(
    ("gains_db", "tilt"),
    [([5] * 2, 1), ([4] * 3, 1), ([8] * 3, 0), ([12], 1)],
    ids=["two-rows", "three-small-rows", "flat", "last-row-only"],
)
def test_leap_in_last_rows_ends_as_watch_in_table_and_summary(gains_db, tilt):
    result = run_trend(make_noise([0] * 60 + gains_db, tilt=tilt))

    [line] = result.summary()
    assert (line["status"], result.rows[-1]["status"]) == ("watch", "watch")
    assert line["change"].startswith("louder in the last rows")


def test_rise_that_spares_loud_low_bands_is_not_blamed_on_microphone():
    """A gain would lift the low bands too, since they are far above the recorder's noise."""
    spectra = np.fft.rfft(make_noise([0] * 80).reshape(80, -1))
    is_low = np.linspace(0, RATE_HZ / 2, spectra.shape[1]) < 130
    spectra[:, is_low] *= 10
    spectra[60:, ~is_low] *= 10 ** (9 / 20)

    result = run_trend(np.fft.irfft(spectra).ravel())

    assert result.rows[-1]["status"] == "alarm"
    assert not any("microphone" in row["change"] for row in result.rows)


def test_gain_step_that_spares_noise_floor_names_microphone():
    spectra = np.fft.rfft(make_noise([0] * 80).reshape(80, -1))
    is_signal = np.linspace(0, RATE_HZ / 2, spectra.shape[1]) < 2300
    spectra[:, is_signal] *= 30
    spectra[60:, is_signal] *= 10 ** (9 / 20)

    last_row = run_trend(np.fft.irfft(spectra).ravel()).rows[-1]

    assert (last_row["status"], "microphone" in last_row["change"]) == ("watch", True)


@pytest.mark.parametrize(("stride", "offset"), [(3, 0), (6, 0), (6, 2), (10, 2)])
def test_sudden_real_failure_is_neither_ok_nor_microphone(data, stride, offset):
    """With fewer snapshots of this bearing, its failure comes within a row or two."""
    audio = machinear.read(data / "lives" / "Bearing3_1.flac")
    snapshots = audio.samples.reshape(-1, 2560)[::-1][offset::stride][::-1]

    result = machinear.trend(Audio(snapshots.ravel(), audio.rate_hz), every_s=0.1)

    assert result.rows[-1]["status"] in ("watch", "alarm")
    assert not any("microphone" in row["change"] for row in result.rows)


def test_version_0_2_state_migrates():
    """It had tracked 45 rows of 'worn' at two speeds, 8 dB louder from the 30th."""
    state = json.loads((Path(__file__).parent / "wear_state_0.2.json").read_text())
    measurement = measure_sound([make_noise([8]).astype(np.float32)], RATE_HZ)

    machine = deserialize_tracker(state["machine"])
    [result] = machine.process_row("worn", measurement, 45, 20, rpm=1000)

    assert [result.score, result.status, result.change, result.since] == state["next_result"]
