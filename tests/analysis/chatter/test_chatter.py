import json
import subprocess
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import machinear
from machinear.analysis.chatter import ChatterStream
from machinear.analysis.chatter.diagnosis import chatter, suggest_speeds
from machinear.core import Audio, InputError
from machinear.dsp.spectra import compute_power_spectrum
from machinear.io.recordings import encode
from machinear.simulate.cutting import Cut, cutting_sound, growth

UNSTABLE_CUT = Cut(6000, 3, teeth=4)
STABLE_CUT = Cut(5250, 3, teeth=4)
MILL = {"rpm": 6000, "teeth": 4}


@pytest.fixture(scope="module")
def unstable_audio():
    assert growth(UNSTABLE_CUT) > 1.1
    return cutting_sound(UNSTABLE_CUT, 3, entry_s=1)


@pytest.fixture(scope="module")
def stable_audio():
    assert growth(STABLE_CUT) < 1
    return cutting_sound(STABLE_CUT, 3, entry_s=0)


def add_tone(audio, hz, amplitude, start_s=0):
    times_s = np.arange(len(audio.samples)) / audio.rate_hz
    tone = np.sin(2 * np.pi * hz * times_s) + 0.2 * np.sin(4 * np.pi * hz * times_s)
    return Audio(audio.samples + amplitude * tone * (times_s >= start_s), audio.rate_hz)


def test_chatter_is_detected_with_onset_and_frequency(unstable_audio):
    result = machinear.chatter(unstable_audio, **MILL)

    expected_hz = np.argmax(compute_power_spectrum(unstable_audio.samples[-16_000:]))
    assert result.verdict == "chatter"
    assert result.onset_s == pytest.approx(1.15, abs=0.25)
    assert result.chatter_hz == pytest.approx(expected_hz, abs=2)


def test_timeline_is_contiguous_from_start(unstable_audio):
    timeline = chatter(unstable_audio, **MILL).timeline

    assert all(before["end"] == after["start"] for before, after in pairwise(timeline))
    assert timeline[0]["start"] == 0
    assert timeline[-1]["label"] == "chatter"


def test_verdicts_match_simulated_stability():
    machines = [(1, 2300), (2, 9100), (3, 5200), (6, 3300)]
    cuts = [Cut(rpm, depth_mm, teeth=teeth) for teeth, rpm in machines for depth_mm in (0.4, 4)]

    verdicts = [chatter(cutting_sound(cut, 2.5), rpm=cut.rpm, teeth=cut.teeth).verdict for cut in cuts]

    assert verdicts == ["chatter" if growth(cut) > 1 else "stable" for cut in cuts]
    assert verdicts.count("chatter") >= 3


def test_period_doubling_chatter_on_spindle_order_is_detected():
    cut = Cut(7091, 4.1, teeth=4)

    result = chatter(cutting_sound(cut, 2), rpm=cut.rpm, teeth=4)

    assert growth(cut) > 1
    assert result.chatter_hz == pytest.approx(6 * cut.rpm / 60, abs=1)


@pytest.mark.parametrize(("cut", "max_rpm"), [(UNSTABLE_CUT, 12_000), (Cut(2500, 1.9), 8000)], ids=["mill", "lathe"])
def test_first_suggested_speed_is_stable(cut, max_rpm):
    result = chatter(cutting_sound(cut, 4), rpm=cut.rpm, teeth=cut.teeth, max_rpm=max_rpm)

    assert growth(cut) > 1 > growth(replace(cut, rpm=result.try_rpm[0]))


def test_suggested_speeds_are_lobe_peaks_within_limits():
    assert suggest_speeds(900, 6, 1656, 2000, 6000) == [4500, 3000, 2250]


def test_slow_turning_is_advised_to_reduce_depth():
    result = chatter(cutting_sound(Cut(1500, 3), 4), rpm=1500, teeth=1, max_rpm=2500)

    assert result.verdict == "chatter"
    assert result.try_rpm == []
    assert result.advice.startswith("Reduce the depth")


@pytest.mark.parametrize("ratio", [0.975, 1, 1.025])
def test_slightly_wrong_speed_is_refined(stable_audio, ratio):
    result = chatter(stable_audio, rpm=5250 * ratio, teeth=4)

    assert result.verdict == "stable"
    assert result.heard_rpm == pytest.approx(5250, rel=0.002)


@pytest.mark.parametrize("rpm", [1050, 1750, 2625, 3500, 4500, 5800, 7700, 10_500])
def test_wrong_speed_is_unsure(stable_audio, rpm):
    result = chatter(stable_audio, rpm=rpm, teeth=4)

    assert (result.verdict, result.chatter_hz, result.try_rpm) == ("unsure", None, [])
    assert "speed" in result.reason


@pytest.mark.parametrize("rpm", [1500, 1800, 2200, 3000, 3367, 5955, 8978])
def test_wrong_speed_of_real_cut_is_corrected(data, rpm):
    result = chatter(data / "milling" / "stable.flac", rpm=rpm, teeth=6)

    assert result.verdict == "unsure"
    assert result.heard_rpm == pytest.approx(4489, rel=0.002)


@pytest.mark.parametrize("rpm", [3000, 5250], ids=["on mains harmonics", "off mains harmonics"])
def test_true_speed_is_stable_without_runout_beside_another_machine(rpm):
    samples = cutting_sound(Cut(rpm, 0.5, teeth=4, runout=0), 3, entry_s=0).samples
    phases = 2 * np.pi * 37.3 * np.arange(len(samples)) / 16_000
    other_machine = sum(0.1 * samples.std() * np.sin(order * phases) for order in range(1, 9))

    assert chatter(samples + other_machine, rate_hz=16_000, rpm=rpm, teeth=4).verdict == "stable"


@pytest.mark.parametrize("teeth", [1, 4])
def test_other_machines_loud_tone_is_unsure(stable_audio, teeth):
    result = chatter(add_tone(stable_audio, 1234.5, 0.1), rpm=5250, teeth=teeth)

    assert result.verdict == "unsure"
    assert "another machine" in result.reason


@pytest.mark.parametrize(
    "cut", [STABLE_CUT, Cut(2300, 0.4), Cut(9100, 0.4, teeth=2)], ids=["four teeth", "lathe", "two teeth"]
)
def test_tone_that_starts_during_stable_cut_is_not_chatter(cut):
    audio = cutting_sound(cut, 4)

    verdicts = {
        chatter(add_tone(audio, hz, 0.3, start_s=1.5), rpm=cut.rpm, teeth=cut.teeth).verdict
        for hz in (611, 760, 1234.5, 23 * cut.rpm / 60, cut.rpm / 30 * cut.teeth + 3)
    }

    assert growth(cut) < 1
    assert "unsure" in verdicts <= {"stable", "unsure"}


@pytest.mark.parametrize("hz", [300, 899, 976, 1234.5, 3100])
@pytest.mark.parametrize("relative_amplitude", [2, 30])
def test_tone_that_starts_during_real_stable_cut_gets_no_advice(data, hz, relative_amplitude):
    audio = machinear.read(data / "milling" / "stable.flac")

    result = chatter(add_tone(audio, hz, relative_amplitude * audio.samples.std(), start_s=4), rpm=4489, teeth=6)

    assert result.verdict in ("stable", "unsure")
    assert result.advice is None


def test_chatter_after_long_stable_cut_is_detected_without_delay():
    cut = replace(UNSTABLE_CUT, depth_mm=0.5)
    stable_second = cutting_sound(cut, 2, entry_s=0).samples[-16_000:]
    unstable = cutting_sound(UNSTABLE_CUT, 2, entry_s=0).samples

    result = chatter(np.r_[np.tile(stable_second, 21), unstable], rate_hz=16_000, **MILL)

    assert growth(cut) < 1
    assert result.onset_s == pytest.approx(21.1, abs=0.25)


def test_decaying_resonance_is_not_chatter(stable_audio):
    times_s = np.arange(16_000) / 16_000
    samples = stable_audio.samples.copy()
    samples[16_000:32_000] += 0.5 * np.exp(-8 * times_s) * np.sin(2 * np.pi * 1180 * times_s)

    assert chatter(samples, rate_hz=16_000, rpm=5250, teeth=4).verdict == "stable"


@pytest.mark.parametrize(
    ("samples", "phrase"),
    [
        pytest.param(np.zeros(32_000), "silent", id="silent"),
        pytest.param(np.ones(100), "too short", id="too short"),
        pytest.param(np.random.default_rng(0).normal(0, 0.1, 48_000), "No cut", id="noise"),
    ],
)
def test_unusable_signal_is_unsure_with_reason(samples, phrase):
    result = chatter(samples, rate_hz=16_000, **MILL)

    assert result.verdict == "unsure"
    assert phrase in result.reason


@pytest.mark.parametrize("block_size", [97, 4000, 30_000])
def test_rows_do_not_depend_on_block_size(unstable_audio, block_size):
    samples = unstable_audio.samples
    expected = ChatterStream(16_000, **MILL).push(samples)
    stream = ChatterStream(16_000, **MILL)

    rows = [row for start in range(0, len(samples), block_size) for row in stream.push(samples[start:][:block_size])]

    assert rows + stream.finish() == json.loads(json.dumps(expected))


def test_memory_does_not_grow_with_recording(stable_audio):
    def measure_peak_bytes(repeats):
        audio = Audio(np.tile(stable_audio.samples, repeats), 16_000)
        tracemalloc.start()
        try:
            chatter(audio, rpm=5250, teeth=4)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(72) < measure_peak_bytes(24) + 200_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param({"rpm": 0}, "rpm must be", id="zero rpm"),
        pytest.param({"rpm": float("nan")}, "rpm must be", id="nan rpm"),
        pytest.param({"teeth": 0}, "1 for turning", id="zero teeth"),
        pytest.param({"teeth": None}, "number of teeth", id="no teeth"),
        pytest.param({"teeth": 400}, "too low for 400 teeth", id="above Nyquist"),
        pytest.param({"min_rpm": 900, "max_rpm": 800}, "Swap", id="swapped limits"),
    ],
)
def test_invalid_settings_are_refused(unstable_audio, settings, message):
    with pytest.raises(InputError, match=message):
        chatter(unstable_audio, **MILL | settings)


def test_command_writes_json_timeline_and_report(cli, unstable_audio, tmp_path):
    encode("cut.wav", unstable_audio)

    outcome = cli("chatter", "cut.wav", "--rpm", 6000, "--teeth", 4, "--json", "-o", "cut.csv", "--report", "cut.html")

    result = json.loads(outcome.out)
    assert outcome.code == 0
    assert result["verdict"] == "chatter"
    assert all(3000 <= rpm <= 7500 for rpm in result["try_rpm"])
    assert machinear.read_table("cut.csv")[-1]["start"] == result["onset_s"]
    assert f"Try {result['try_rpm'][0]} rpm" in (tmp_path / "cut.html").read_text()


def test_table_gets_result_for_each_row_and_reports_failures(cli, unstable_audio, tmp_path):
    encode("cut.wav", unstable_audio)
    (tmp_path / "cuts.csv").write_text("path,start,end,tool\ncut.wav,0.5,3,T7\nmissing.wav,0,1,T8\n")

    outcome = cli("chatter", "cuts.csv", "--rpm", 6000, "--teeth", 4, "--json", "-o", "out.csv")

    [result] = json.loads(outcome.out)
    last_row = machinear.read_table("out.csv")[-1]
    assert outcome.code == 1
    assert "missing.wav" in outcome.err
    assert result["onset_s"] == pytest.approx(1.15, abs=0.25)
    assert (last_row["start"], last_row["tool"]) == (result["onset_s"], "T7")


def test_row_columns_take_precedence_over_options(cli, unstable_audio, tmp_path):
    encode("cut.wav", unstable_audio)
    (tmp_path / "cuts.csv").write_text("path,Teeth,Max RPM,min_rpm\ncut.wav,4,12000,9000\ncut.wav,four,,\n")

    outcome = cli("chatter", "cuts.csv", "--rpm", 6000, "--teeth", 2, "--max-rpm", 7000, "--json")

    [result] = json.loads(outcome.out)
    assert result["teeth"] == 4
    assert 9000 <= min(result["try_rpm"]) <= max(result["try_rpm"]) <= 12_000
    assert "teeth column must hold a number" in outcome.err


def test_stereo_m4a_gives_same_frequency(cli, unstable_audio, program):
    encode("cut.wav", unstable_audio)
    arguments = ["-v", "error", "-i", "cut.wav", "-ar", "44100", "-ac", "2", "cut.m4a"]
    subprocess.run([program("ffmpeg"), *arguments], check=True)

    assert chatter("cut.m4a", **MILL).chatter_hz == pytest.approx(chatter(unstable_audio, **MILL).chatter_hz, abs=1)


def test_real_mill_is_advised_its_known_stable_speed(data):
    rpm = chatter(data / "milling" / "chatter.flac", rpm=1656, teeth=6, max_rpm=6000).try_rpm[0]

    assert chatter(data / "milling" / "stable.flac", rpm=rpm, teeth=6).verdict == "stable"
    assert chatter(data / "milling" / "chatter.flac", rpm=rpm, teeth=6).verdict == "unsure"
