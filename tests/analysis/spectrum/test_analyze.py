"""`analyze`, against analytic signals, simulations and real records."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
from scipy import stats

from machinear.analysis.spectrum.survey import analyze
from machinear.core import Audio, InputError
from machinear.io.recordings import encode
from machinear.simulate.bearing import bearing_sound
from machinear.simulate.motor import motor

RATE_HZ = 8000
TIMES_S = np.arange(9 * RATE_HZ) / RATE_HZ
NOISE = np.random.default_rng(0).standard_normal(len(TIMES_S))


def make_sine(hz, amplitude=1.0):
    return amplitude * np.sin(2 * np.pi * hz * TIMES_S)


def make_shaft(hz=24.3):
    return sum(make_sine(order * hz, 1 / order) for order in range(1, 6)) + 0.05 * NOISE


def analyze_array(samples, **settings):
    return analyze(samples, rate_hz=RATE_HZ, **settings)


def test_sine_has_textbook_rms_crest_factor_and_kurtosis_despite_offset():
    result = analyze_array(make_sine(123.4, 2) + 50, unit="g")

    assert [result.rms, result.peak] == pytest.approx([2**0.5, 2], rel=1e-3)
    assert [result.crest_factor, result.kurtosis] == pytest.approx([2**0.5, 1.5], rel=1e-3)


def test_kurtosis_matches_scipy():
    samples = NOISE**3 + TIMES_S

    assert analyze_array(samples).kurtosis == pytest.approx(stats.kurtosis(samples, fisher=False), rel=1e-3)


def test_one_pascal_is_94_db_spl():
    result = analyze_array(make_sine(1000, 0.05 * 2**0.5), sensitivity="50 mV/Pa")

    assert result.level_db == pytest.approx(93.98, abs=0.01)
    assert result.level_unit == "dB SPL"
    assert result.velocity_mm_s is None


@pytest.mark.parametrize("hz", [11, 24.7, 159.2, 990])
@pytest.mark.parametrize(("unit", "mm_s2"), [("g", 9806.65), ("m/s2", 1000)])
def test_velocity_is_acceleration_over_angular_frequency(hz, unit, mm_s2):
    result = analyze_array(make_sine(hz, 2**0.5), unit=unit)

    assert result.velocity_mm_s == pytest.approx(mm_s2 / (2 * np.pi * hz), rel=0.002)


def test_velocity_excludes_components_outside_10_to_1000_hz():
    result = analyze_array(make_sine(5, 10) + make_sine(100, 2**0.5) + make_sine(1500, 30), unit="m/s2")

    assert result.velocity_mm_s == pytest.approx(1000 / (2 * np.pi * 100), rel=0.002)


def test_velocity_of_white_noise_matches_integral_of_density():
    expected = 1000 * np.sqrt((1 / 10 - 1 / 1000) / (RATE_HZ / 2)) / (2 * np.pi)

    assert analyze_array(NOISE, unit="m/s2").velocity_mm_s == pytest.approx(expected, rel=0.1)


def test_velocity_is_omitted_if_clip_does_not_resolve_10_hz():
    assert analyze_array(make_sine(100)[:800], unit="g").velocity_mm_s is None


def test_order_levels_match_sine_amplitudes():
    result = analyze_array(make_shaft(), unit="m/s2")

    assert result.rpm == pytest.approx(60 * 24.3, rel=1e-3)
    assert [row["rms"] for row in result.orders[:5]] == pytest.approx(0.5**0.5 / np.arange(1, 6), rel=0.01)
    assert result.orders[0]["velocity_mm_s"] == pytest.approx(707.1 / (2 * np.pi * 24.3), rel=0.01)
    assert [row["height_db"] is None for row in result.orders] == 5 * [False] + 5 * [True]


@pytest.mark.parametrize("mains_hz", [50, 60])
def test_mains_lines_are_listed_and_not_ranked(mains_hz):
    result = analyze_array(make_shaft() + sum(make_sine(k * mains_hz, 3) for k in (1, 2, 3, 4)))

    assert result.mains_hz == mains_hz
    assert [line["hz"] for line in result.mains_lines] == pytest.approx(mains_hz * np.arange(1, 5), abs=0.05)
    assert [candidate["hz"] for candidate in result.speeds] == pytest.approx([24.3], rel=1e-3)


def test_amplitude_modulation_gives_textbook_sidebands_and_envelope_line():
    result = analyze_array(make_shaft() + (1 + make_sine(24.3, 0.5)) * make_sine(2345, 2))

    [group] = result.sidebands
    assert [group["carrier_hz"], group["spacing_order"]] == pytest.approx([2345, 1], rel=1e-3)
    assert group["steps"] == [-1, 1]
    assert group["level_db"] == pytest.approx(20 * np.log10(0.25), abs=0.2)
    assert result.envelope.power[90:105].sum() == pytest.approx(0.5, rel=0.02)


def test_bearing_number_locates_defect_in_envelope():
    result = analyze(motor("bearing", 8, rate_hz=16_000, severity=3), geometry=6205)

    strongest = max(result.defects, key=lambda defect: defect["height_db"] or 0)
    assert result.rpm == pytest.approx(1480, rel=0.003)
    assert strongest["fault"] == "outer"
    assert any(family["order"] == pytest.approx(3.585, rel=0.003) for family in result.families)


@pytest.mark.parametrize(("rpm", "phrase"), [(1500, "That agrees"), (1000, "does not agree")], ids=["slip", "wrong"])
def test_stated_speed_is_tested(rpm, phrase):
    result = analyze_array(make_shaft(), rpm=rpm)

    assert result.rpm == pytest.approx(60 * 24.3, rel=1e-3)
    assert phrase in result.reason


@pytest.mark.parametrize(
    "samples", [NOISE, NOISE + make_sine(50) + make_sine(100), NOISE[:300]], ids=["noise", "hum", "300 samples"]
)
def test_signal_without_shaft_has_no_speed(samples):
    result = analyze_array(samples)

    assert result.rpm is None
    assert result.reason.startswith("Cannot tell")


def test_tachometer_gives_speed(cli):
    encode("a.wav", Audio(np.c_[0.1 * NOISE, 0.5 * (TIMES_S * 17 % 1 < 0.2)], RATE_HZ))

    assert json.loads(cli("analyze", "a.wav", "--tacho", 2, "--json").out)["rpm"] == pytest.approx(1020, rel=1e-3)


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        pytest.param(0 * NOISE, {}, "silent", id="silence"),
        pytest.param(NOISE[:100], {}, "at least 256", id="too short"),
        pytest.param(NOISE, {"unit": "volts"}, "unit must be one of", id="unknown unit"),
        pytest.param(NOISE, {"sensitivity": 0.1}, "needs a unit", id="no unit"),
        pytest.param(NOISE, {"unit": "g", "sensitivity": 0}, "above 0", id="zero sensitivity"),
        pytest.param(NOISE, {"unit": "g", "sensitivity": "50mV/Pa"}, "that of the sensitivity", id="two units"),
    ],
)
def test_invalid_input_is_refused(samples, settings, message):
    with pytest.raises(InputError, match=message):
        analyze_array(samples, **settings)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
@pytest.mark.parametrize("settings", [{"unit": "g"}, {"sensitivity": "100mV/g"}], ids=["unit alone", "volts"])
def test_pcm_without_full_scale_is_refused(tmp_path, name, settings):
    soundfile.write(tmp_path / name, make_sine(100, 0.5), RATE_HZ)

    with pytest.raises(InputError, match="full scale"):
        analyze(tmp_path / name, **settings)


@pytest.mark.parametrize(
    ("subtype", "level_unit"), [("PCM_16", "dB re full scale"), ("FLOAT", "dB re 1 (unit not given)")]
)
def test_only_pcm_is_relative_to_full_scale(tmp_path, subtype, level_unit):
    soundfile.write(tmp_path / "a.wav", 0.1 * NOISE, RATE_HZ, subtype)

    assert analyze(tmp_path / "a.wav").level_unit == level_unit


def test_memory_does_not_grow_with_recording():
    def measure_peak_bytes(repeats):
        audio = Audio(np.tile(make_shaft(), repeats), RATE_HZ)
        tracemalloc.start()
        try:
            analyze(audio)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(45) < 1.1 * measure_peak_bytes(15)


def test_result_with_spectra_is_json_serialisable():
    values = json.loads(json.dumps(analyze_array(make_sine(100, 2)).as_dict(spectra=True), allow_nan=False))

    assert values["spectrum"]["rms"][round(100 / values["spectrum"]["bin_hz"])] == pytest.approx(2**0.5, rel=1e-3)


def test_command_prints_summary_and_writes_spectra_and_report(cli, tmp_path):
    encode("pump.wav", bearing_sound("inner", rpm=1772, rate_hz=8000))
    arguments = ["analyze", "pump.wav", "--unit", "g", "--sensitivity", 0.0625, "--geometry", 6205, "-o", "s.csv"]

    outcome = cli(*arguments, "--report", "s.html")

    with open("s.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    strongest = max(rows[560:720], key=lambda row: float(row["envelope_rms"]))  # From 140 to 180 Hz.
    assert outcome.code == 0
    assert "mm/s RMS" in outcome.out
    assert float(strongest["hz"]) == pytest.approx(5.4152 * 1772 / 60, rel=0.01)
    assert (tmp_path / "s.html").read_text().count("data:image") == 3
    assert cli(*arguments).code == 0, "the command may replace its own output"


@pytest.mark.parametrize("sample_count", [300, 30_000])
def test_report_is_written_without_any_line(cli, sample_count):
    encode("noise.wav", Audio(0.1 * NOISE[:sample_count], RATE_HZ))

    assert cli("analyze", "noise.wav", "--report", "s.html").code == 0


def test_table_rows_have_separate_calibration_and_failures_are_reported(cli, tmp_path):
    encode("a.wav", Audio(make_sine(100, 0.5), RATE_HZ))
    (tmp_path / "t.csv").write_text("path,unit,sensitivity\na.wav,g,0.1\na.wav,Pa,0.5\nmissing.wav,g,1\n")

    outcome = cli("analyze", "t.csv", "--json")

    assert outcome.code == 1
    assert [result["peak"] for result in json.loads(outcome.out)] == pytest.approx([5, 1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "rpm"),
    [("clips/bearing/0009.flac", 1748), ("clips/bearing/0002.flac", 1722), ("milling/stable.flac", 4489)],
)
def test_real_record_has_true_speed_first(data, name, rpm):
    assert analyze(data / name).speeds[0]["rpm"] == pytest.approx(rpm, rel=0.003)
