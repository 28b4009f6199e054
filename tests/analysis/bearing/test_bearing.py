import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import machinear
from machinear.analysis.bearing.defects import Geometry, resolve_defect_orders
from machinear.analysis.bearing.diagnosis import bearing
from machinear.core import Audio, InputError
from machinear.io.recordings import encode
from machinear.simulate.bearing import ORDERS, bearing_sound

# From the data sheet of a 6203. All are within 2% of a shaft harmonic, except the cage's.
ORDERS_6203 = {"inner": 4.9469, "outer": 3.0530, "ball": 3.9874, "cage": 0.3817}
ORDERS_TEXT = "inner=5.4152,outer=3.5848,ball=4.7135"


def test_geometry_gives_data_sheet_orders():
    assert Geometry(9, 0.3126, 1.537).compute_orders() == pytest.approx(ORDERS, abs=3e-4)


@pytest.mark.parametrize(
    ("designation", "expected"),
    [(6205, ORDERS), ("6205-2RS", ORDERS), ("6205 zz/c3", ORDERS), ("6203", ORDERS_6203)],
    ids=["integer", "seal suffix", "two suffixes", "6203"],
)
def test_bearing_number_gives_data_sheet_orders(designation, expected):
    assert resolve_defect_orders(None, designation) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "inner=5.4,outer=3.6",
        " Outer = 3.6, Inner = 5.4 ",
        "inner=5,4;outer=3,6",
        "inner=5,4,outer=3,6",
        "BPFI:5.4 BPFO:3.6",
    ],
)
def test_orders_text_accepts_common_spellings(text):
    assert resolve_defect_orders(text, None) == {"inner": 5.4, "outer": 3.6}


@pytest.mark.parametrize(
    ("orders", "geometry", "message"),
    [
        pytest.param(None, None, "got neither", id="neither"),
        pytest.param(ORDERS_TEXT, "balls=9", "got both", id="both"),
        pytest.param("5.4,3.6", None, "cannot be read", id="no names"),
        pytest.param("inner=162", None, "not hertz", id="hertz"),
        pytest.param({"inner": float("nan")}, None, "must be from", id="nan"),
        pytest.param("inner=3.6,outer=5.4", None, "Swap", id="swapped races"),
        pytest.param("inner=5,inner=6", None, "once", id="repeated name"),
        pytest.param("race=5", None, "may name", id="unknown name"),
        pytest.param("bsf=2.36", None, "twice", id="ambiguous bsf"),
        pytest.param(None, "balls=9,ball-diameter=8", "lacks pitch_diameter", id="missing dimension"),
        pytest.param(None, "balls=9,ball_diameter=8,pitch_diameter=1.5", "same unit", id="mixed units"),
        pytest.param(None, "22216", "not a known bearing number", id="unknown number"),
        pytest.param(None, "6205 ETN9", "not a known bearing number", id="other internal design"),
    ],
)
def test_invalid_bearing_is_refused_with_cause(orders, geometry, message):
    with pytest.raises(InputError, match=message):
        resolve_defect_orders(orders, geometry)


@pytest.mark.parametrize("fault", ORDERS)
def test_fault_is_named_among_gear_tones_at_rounded_speed(fault):
    result = machinear.bearing(bearing_sound(fault, rpm=1772), rpm=1800, orders=ORDERS)

    [match] = [match for match in result.evidence if match["fault"] == fault]
    assert result.fault == fault
    assert result.heard_rpm == pytest.approx(1772, rel=0.002)
    assert match["found_hz"] == pytest.approx(ORDERS[fault] * 1772 / 60, rel=0.01)


@pytest.mark.parametrize("fault", ["inner", "outer"])
def test_fault_near_shaft_harmonic_is_named(fault):
    audio = bearing_sound(fault, rpm=1750, orders=ORDERS_6203, duration_s=9)

    assert bearing(audio, rpm=1750, orders=ORDERS_6203).fault == fault


@pytest.mark.parametrize("settings", [{"gears": 0}, {}, {"wander": 0.005}], ids=["noise", "gears", "fluctuating speed"])
def test_blade_pass_near_defect_orders_is_not_a_fault(settings):
    speeds = np.random.default_rng(1).uniform(1200, 3000, 15)

    faults = {
        bearing(bearing_sound(rpm=rpm, seed=seed, rate_hz=8000, **settings), rpm=rpm, orders=ORDERS_6203).fault
        for seed, rpm in enumerate(speeds)
    }

    assert faults == {"none"}


@pytest.mark.parametrize(
    ("fault", "settings"), [("ball", {"tumbling": True}), ("outer", {"wander": 0.005})], ids=["tumbling", "fluctuating"]
)
def test_fault_with_smeared_lines_is_named(fault, settings):
    assert bearing(bearing_sound(fault, duration_s=9, **settings), rpm=1800, orders=ORDERS).fault == fault


def test_random_impacts_are_not_a_fault():
    random = np.random.default_rng(0)
    samples = random.normal(0, 0.01, 80_000) + (random.random(80_000) < 0.006) * random.exponential(0.2, 80_000)

    assert bearing(samples, rate_hz=16_000, rpm=1800, orders=ORDERS).fault == "none"


def test_selected_band_contains_excited_resonance():
    noise = np.random.default_rng(0).normal(0, 0.01, 80_000)
    delays_s = np.arange(80_000) / 16_000 % (1 / (3.5848 * 30))
    impacts = 0.03 * np.exp(-900 * delays_s) * np.sin(2 * np.pi * 5200 * delays_s)

    result = bearing(noise + impacts, rate_hz=16_000, rpm=1800, orders=ORDERS)

    assert result.fault == "outer"
    assert 3000 < result.band_hz[0] < 5200 < result.band_hz[1]


def test_long_recording_is_decided_by_vote_in_constant_memory():
    healthy, damaged = (bearing_sound(fault, duration_s=8.54, rate_hz=6000).samples for fault in ("none", "outer"))

    def diagnose_with_peak_bytes(pieces):
        audio = Audio(np.concatenate(pieces), 6000)
        tracemalloc.start()
        try:
            return bearing(audio, rpm=1800, orders=ORDERS, jobs=1), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    frequent, short_peak_bytes = diagnose_with_peak_bytes([healthy, damaged] * 6)
    isolated, long_peak_bytes = diagnose_with_peak_bytes([damaged] + [healthy] * 39)

    assert frequent.fault == "outer"
    assert isolated.fault == "none"
    assert "only 1 of 40" in isolated.reason
    assert long_peak_bytes < 1.2 * short_peak_bytes


@pytest.mark.parametrize(
    ("samples", "rate_hz", "message"),
    [
        pytest.param(np.zeros(32_000), 16_000, "silent", id="silent"),
        pytest.param(np.ones(1600), 16_000, "3.0 shaft revolutions", id="too short"),
        pytest.param(np.ones(5000), 500, "too low", id="low sample rate"),
    ],
)
def test_unusable_signal_is_refused(samples, rate_hz, message):
    with pytest.raises(InputError, match=message):
        bearing(samples, rate_hz=rate_hz, rpm=1800, orders=ORDERS)


def test_long_required_duration_is_not_in_exponent_notation():
    with pytest.raises(InputError, match=r"Record 1280\.0 s"):
        bearing(np.ones(16_000), rate_hz=16_000, rpm=12, orders=ORDERS)


@pytest.mark.parametrize("fault", ["none", "inner"])
@pytest.mark.parametrize("suffix", ["m4a", "mp3", "webm"])
def test_lossy_stereo_file_gives_same_fault(cli, program, suffix, fault):
    encode("in.wav", bearing_sound(fault))
    arguments = ["-v", "error", "-i", "in.wav", "-ar", "48000", "-ac", "2", f"out.{suffix}"]
    subprocess.run([program("ffmpeg"), *arguments], check=True)

    assert bearing(f"out.{suffix}", rpm=1800, orders=ORDERS).fault == fault


def test_command_writes_json_table_and_report(cli, tmp_path):
    encode("pump.wav", bearing_sound("outer"))
    geometry = "balls=9,ball_diameter=7.94,pitch_diameter=39.04"

    outcome = cli(
        "bearing", "pump.wav", "--rpm", 1800, "--geometry", geometry, "--json", "-o", "b.csv", "--report", "b.html"
    )

    [row] = machinear.read_table("b.csv")
    assert outcome.code == 0
    assert json.loads(outcome.out)["fault"] == "outer"
    assert (row["label"], row["start"], row["end"]) == ("outer", 0, 5)
    assert "Outer race fault" in (tmp_path / "b.html").read_text()


@pytest.mark.parametrize("options", [[], ["--orders", "outer=7.3"]], ids=["columns alone", "columns and option"])
def test_each_row_has_separate_bearing_and_channel(cli, tmp_path, options):
    channels = [bearing_sound("outer").samples, bearing_sound("inner", orders=ORDERS_6203, rpm=1790).samples]
    encode("a.wav", Audio(np.stack(channels, axis=1), 16_000))
    table = f'path,rpm,Orders,geometry,channel\na.wav,1800,"{ORDERS_TEXT}",,1\na.wav,1800,,6203,2\n'
    (tmp_path / "t.csv").write_text(table)

    results = json.loads(cli("bearing", "t.csv", "--json", *options).out)

    assert [result["fault"] for result in results] == ["outer", "inner"]
    assert [result["orders"]["outer"] for result in results] == pytest.approx([3.5848, 3.053], rel=1e-3)


def test_row_without_bearing_is_reported(cli, tmp_path):
    encode("a.wav", bearing_sound("outer"))
    (tmp_path / "t.csv").write_text("path,geometry\na.wav,6205\nb.wav,\n")

    outcome = cli("bearing", "t.csv", "--rpm", 1800)

    assert outcome.code == 1
    assert "b.wav: Give either" in outcome.err


def test_rows_with_different_bearings_cannot_be_pooled():
    rows = [{"path": "a.wav", "geometry": "6205"}, {"path": "b.wav", "geometry": "6203"}]

    with pytest.raises(InputError, match="same bearing"):
        bearing(rows, rpm=1800)


def test_analysis_commands_do_not_import_scipy_or_matplotlib():
    modules = "machinear.cli.analyze, machinear.cli.bearing, machinear.cli.chatter"
    code = f"import sys, {modules}; print({{'scipy', 'matplotlib'}} & set(sys.modules))"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("synchronous_rpm", [None, 1800], ids=["true speed", "synchronous speed"])
def test_real_records_get_true_fault_or_none(data, synchronous_rpm):
    rows = machinear.read_table(data / "clips" / "bearing" / "records.csv")

    results = [bearing(row["path"], rpm=synchronous_rpm or row["rpm"], orders=ORDERS_TEXT) for row in rows]

    pairs = [(row["label"], result.fault) for row, result in zip(rows, results)]
    assert np.mean([expected == fault for expected, fault in pairs]) >= 0.56
    assert np.mean([fault not in (expected, "none") for expected, fault in pairs]) <= 0.03
    assert ("none", "none") in pairs
    assert [result.heard_rpm for result in results] == pytest.approx([row["rpm"] for row in rows], rel=0.01)
