"""The regressor, on simulated machines with known speed and load."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score
from sounds import RATE_HZ, make_noise, make_tone, save_recording

import machinear
from machinear import Audio, InputError, Regressor
from machinear.simulate.motor import motor
from machinear.tasks.regression.features import LOG_FREQUENCY_STEP, LineFeatures
from machinear.tasks.regression.heads import MAX_SHIFT, Correlator

SPEEDS = (1000, 1200, 1600, 1800)


def simulate_motor(rpm, duration_s=1, seed=0):
    return motor("healthy", duration_s, rate_hz=RATE_HZ, rpm=rpm, seed=seed).samples


def simulate_loads(loads, seed):
    """Return clips whose noise level in dB is the load plus an error of 1 dB, over a constant tone."""
    generator = np.random.default_rng(seed)
    gains = 10 ** ((np.asarray(loads) + generator.standard_normal(len(loads))) / 20)
    return gains[:, None] * generator.normal(0, 0.02, (len(loads), RATE_HZ // 5)) + make_tone(3000, 0.2, level=0.1)


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speeds")
    rows = []
    for rpm in SPEEDS:
        path = save_recording(directory / f"{rpm}.wav", simulate_motor(rpm, 6, seed=rpm))
        rows += [{"path": str(path), "start": start, "end": start + 1, "group": rpm, "rpm": rpm} for start in range(6)]
    machinear.write_table(rows, directory / "speeds.csv")
    return directory / "speeds.csv"


@pytest.fixture(scope="module")
def model_path(table_path):
    Regressor(target="rpm").fit(table_path).save(table_path.with_suffix(".ear"))
    return table_path.with_suffix(".ear")


@pytest.fixture(scope="module")
def model(model_path):
    return machinear.load(model_path)


def test_speed_change_shifts_the_line_spectrum_by_its_logarithm():
    features = LineFeatures.from_max_hz(7500, 1.0)
    pieces = np.array(
        [
            make_noise(seed=seed) + make_tone(ratio * 400) + make_tone(ratio * 1130)
            for seed, ratio in enumerate((1, 1.3))
        ]
    )
    lines = features.get_line_spectra(features(pieces, RATE_HZ))

    shift = Correlator(lines[:1]).correlate(lines[1]).argmax() - MAX_SHIFT

    assert shift == pytest.approx(np.log(1.3) / LOG_FREQUENCY_STEP, abs=1)


@given(st.integers(1, 400), st.sampled_from([200, 1000, 44_100]), st.sampled_from([0.0, 1e-8, 1.0]))
def test_features_are_finite_and_named_for_any_length_rate_and_level(length, rate_hz, level):
    features = LineFeatures.from_max_hz(rate_hz / 2, 0.2)

    values = features(level * np.random.default_rng(0).standard_normal((2, length), np.float32), rate_hz)

    assert np.isfinite(values).all()
    assert values.shape[1] == len(set(features.column_names()))


@pytest.mark.parametrize("rpm", [1000, 1090, 1400, 1730], ids="{} rpm".format)
def test_speed_is_estimated_within_one_percent(model, rpm):
    [row] = model.predict(Audio(simulate_motor(rpm, seed=1), RATE_HZ))

    assert (row["label"], row["cause"]) == ("estimated", "")
    assert row["value"] == pytest.approx(rpm, rel=0.01)
    assert row["low"] <= row["value"] <= row["high"] < row["low"] + 80


@pytest.mark.parametrize("gain", [0.5, 2], ids=["quieter", "louder"])
def test_speed_estimate_is_invariant_to_gain(model, gain):
    [row] = model.predict(Audio(gain * simulate_motor(1400), RATE_HZ))

    assert row["value"] == pytest.approx(1400, rel=0.01)


@pytest.mark.parametrize(("rpm", "side"), [(750, "below"), (2300, "above")], ids=["slow", "fast"])
def test_speed_outside_the_learned_range_is_unknown(model, rpm, side):
    [row] = model.predict(Audio(simulate_motor(rpm), RATE_HZ))

    assert (row["label"], row["cause"]) == ("unknown", "out of range")
    assert row["change"] == f"rpm is {side} the learned range, 1000 to 1800"


@pytest.mark.parametrize(
    "samples", [make_noise(), make_tone(5000) + make_noise(level=0.01)], ids=["noise", "other machine"]
)
def test_other_sound_is_unknown(model, samples):
    [row] = model.predict(Audio(samples, RATE_HZ))

    assert (row["label"], row["cause"]) == ("unknown", "other sound")


def test_silence_has_no_value(model):
    [row] = model.predict(Audio(np.zeros(RATE_HZ), RATE_HZ))

    assert (row["label"], row["cause"], row["value"]) == ("unknown", "no signal", None)


def test_long_row_ignores_a_minority_of_unknown_pieces(model):
    [row] = model.predict(Audio(np.r_[simulate_motor(1400, 3), make_noise()], RATE_HZ), every_s=4)

    assert row["label"] == "estimated"
    assert row["value"] == pytest.approx(1400, rel=0.01)


def test_rpm_column_does_not_affect_the_estimate(model, table_path):
    [row] = model.predict({"path": table_path.with_name("1200.wav"), "rpm": 1700})

    assert row["value"] == pytest.approx(1200, rel=0.01)


def test_stream_rows_equal_file_rows(model):
    samples = np.r_[simulate_motor(1100, 2), simulate_motor(1500, 2)]
    stream = model.stream(RATE_HZ)

    rows = [row for block in np.array_split(samples, 7) for row in stream.push(block)] + stream.finish()

    expected = model.predict(samples, rate_hz=RATE_HZ)
    assert [row["value"] for row in rows] == pytest.approx([row["value"] for row in expected], abs=0.1)


def test_nonproportional_setting_is_interpolated():
    def simulate_settings(settings, seed):
        return [simulate_motor(900 + 14 * setting, seed=seed + index) for index, setting in enumerate(settings)]

    settings = np.repeat([20, 35, 50, 65, 80], 3)
    regressor = Regressor(rate_hz=RATE_HZ).fit(simulate_settings(settings, 0), settings, settings)

    assert regressor.predict(simulate_settings([27, 58], 100)) == pytest.approx([27, 58], abs=1.5)


def test_interval_has_nominal_coverage_for_a_continuous_signed_target():
    train_loads, test_loads = np.random.default_rng(0).uniform(-6, 6, (2, 300))
    regressor = Regressor(rate_hz=RATE_HZ).fit(simulate_loads(train_loads, 1), train_loads)

    lows, highs = regressor.predict_interval(simulate_loads(test_loads, 2)).T

    assert np.mean((lows <= test_loads) & (test_loads <= highs)) == pytest.approx(0.9, abs=0.06)
    # The exact interval for a Gaussian error of 1 dB is 3.3 dB wide.
    assert np.mean(highs - lows) < 4


def test_target_unrelated_to_the_sound_gives_a_warning():
    targets = np.random.default_rng(0).uniform(1, 2, 60)

    model = Regressor(rate_hz=RATE_HZ).fit(simulate_loads(np.zeros(60), 1), targets).model_

    assert any("hardly better than a constant" in warning for warning in model.card()["warnings"])


def test_regressor_works_with_cross_val_score():
    loads = np.random.default_rng(0).uniform(0, 12, 60)

    assert cross_val_score(Regressor(rate_hz=RATE_HZ), simulate_loads(loads, 1), loads, cv=2).min() > 0.8


def test_tachometer_supplies_the_target(cli, tmp_path):
    for rpm in SPEEDS:
        pulses = 0.5 * (np.arange(4 * RATE_HZ) * rpm / 60 / RATE_HZ % 1 < 0.1)
        save_recording(tmp_path / f"in/take{rpm}.wav", np.c_[simulate_motor(rpm, 4), pulses])

    outcome = cli(
        "train", "regressor", "in", "--target", "rpm", "--tacho", "2", "--every", "1", "-o", "m.ear", "--json"
    )

    assert json.loads(outcome.out)["range"] == pytest.approx([1000, 1800], rel=0.01)


def test_commands_train_and_predict_with_reports(cli, table_path, tmp_path):
    save_recording(tmp_path / "shift.wav", np.r_[simulate_motor(1400, 5), np.zeros(RATE_HZ)])

    training = cli("train", "regressor", table_path, "--target", "rpm", "-o", "m.ear", "--report", "m.html")
    cli("predict", "m.ear", "shift.wav", "-o", "out.csv", "--report", "out.html")

    rows = machinear.read_table(tmp_path / "out.csv")
    assert "Learned rpm from 1000 to 1800" in training.out
    assert [float(row["value"]) for row in rows[:5]] == pytest.approx([1400] * 5, rel=0.01)
    assert rows[5]["cause"] == "no signal"
    assert "How the spectral lines move" in (tmp_path / "m.html").read_text()
    assert "1 rows are unknown" in (tmp_path / "out.html").read_text()


def test_evaluate_reports_metrics_of_its_held_out_rows(cli, table_path, tmp_path):
    outputs = ["--json", "-o", "rows.csv", "--report", "r.html"]

    result = json.loads(cli("evaluate", "regressor", table_path, "--target", "rpm", *outputs).out)

    rows = machinear.read_table(tmp_path / "rows.csv")
    truths, values, lows, highs = np.array(
        [[row[key] for key in ("truth", "value", "low", "high")] for row in rows], float
    ).T
    [figures] = result["recipes"]
    assert figures["error"] == pytest.approx(np.abs(values - truths).mean())
    assert figures["coverage"] == pytest.approx(np.mean((lows <= truths) & (truths <= highs)))
    assert any("12 of 24 held-out pieces lie outside" in warning for warning in result["warnings"])
    assert "The largest errors" in (tmp_path / "r.html").read_text()


def test_evaluate_uses_the_target_of_a_saved_model(cli, model_path, table_path):
    [figures] = json.loads(cli("evaluate", model_path, table_path, "--json").out)["recipes"]

    assert figures["clips"] == 24
    assert figures["relative_error"] < 0.01


def test_learning_curve_ends_at_the_cross_validated_error():
    loads = np.random.default_rng(0).uniform(0, 12, 40)
    regressor = Regressor(settings={"alignment": False}, rate_hz=RATE_HZ)

    figures = machinear.evaluate(regressor, simulate_loads(loads, 1), loads, cv=2, learning_curve=True).figures

    assert figures["learning_curve"]["values"][0] > figures["learning_curve"]["values"][-1] == figures["error"]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        pytest.param([1, 2, "fast"], "has the value 'fast'", id="text"),
        pytest.param([1, 2, np.inf], "finite number", id="infinity"),
        pytest.param([1, 2, None], "labels are missing", id="missing"),
        pytest.param([1, 2, 2], "3 or more values", id="two values"),
    ],
)
def test_invalid_targets_are_refused(targets, message):
    with pytest.raises(InputError, match=message):
        Regressor(rate_hz=RATE_HZ).fit(simulate_loads([0, 1, 2], 0), targets)


def test_predict_imports_no_training_library(model_path, table_path):
    script = (
        "import sys; from machinear.cli.main import main; main(sys.argv[1:]);"
        "print(sorted({'sklearn', 'torch', 'scipy', 'matplotlib'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "predict", model_path, table_path.with_name("1200.wav")]

    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("[]\n")
