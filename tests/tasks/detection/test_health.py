"""Faults are never learned as normal."""

import json

import numpy as np
import pandas as pd
import pytest
from sounds import RATE_HZ, get_label_fraction, make_motor_sound, save_recording

import machinear
from machinear import Detector, InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few to promise|not labelled normal)")

GOOD, BAD = make_motor_sound(seconds=30), make_motor_sound("bearing", 20, 5)


def train_detector(cli, *options):
    done = cli("train", "detector", *options, "-o", "m.ear", "--json")
    assert done.code == 0, done.err
    assert (
        get_label_fraction(
            "anomalous", machinear.load("m.ear").predict(make_motor_sound("bearing", 5, 9), rate_hz=RATE_HZ)
        )
        == 1
    )
    return json.loads(done.out)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("pass/a", "fail/a"),
        ("IO/a", "NIO/a"),
        ("stable/a", "chatter/a"),
        ("healthy", "faulty"),
        ("pump 1/No Fault/a", "pump 1/bearing/a"),
        ("2025-03-01/a", "diagnosed/a"),
    ],
)
def test_names_that_settle_health_keep_the_faults_out(cli, tmp_path, good, bad):
    save_recording(tmp_path / f"in/{good}.wav", GOOD)
    save_recording(tmp_path / f"in/{bad}.wav", BAD)

    assert train_detector(cli, "in")["clips"] == 30


def test_ambiguous_names_require_the_normal_option(cli, tmp_path):
    save_recording(tmp_path / "in/red/a.wav", GOOD)
    save_recording(tmp_path / "in/blue/a.wav", BAD)

    refused = cli("train", "detector", "in", "-o", "m.ear")

    assert (refused.code, "--normal" in refused.err, (tmp_path / "m.ear").exists()) == (2, True, False)
    assert train_detector(cli, "in", "--normal", "Red")["normal"] == {"red": 1}


@pytest.mark.parametrize("names", [("2025-03-01", "2025-03-02"), ("take 1", "take 2")])
def test_dates_and_takes_are_not_classes(cli, tmp_path, names):
    for seed, name in enumerate(names):
        save_recording(tmp_path / f"in/{name}/a.wav", make_motor_sound(seconds=20, seed=seed))

    assert train_detector(cli, "in")["clips"] == 40


def test_a_tables_health_may_be_in_any_column(cli, tmp_path):
    paths = [save_recording(tmp_path / "a.wav", GOOD), save_recording(tmp_path / "b.wav", BAD)]
    pd.DataFrame({"path": paths, "result": ["OK", "NOK"]}).to_csv("t.csv", index=False)

    assert train_detector(cli, "t.csv", "--target", "result")["clips"] == 30
    assert "result" in cli("train", "detector", "t.csv", "-o", "m.ear", "--target", "verdict").err


def test_clipped_pieces_are_left_out(cli, tmp_path):
    save_recording(tmp_path / "a.wav", np.r_[GOOD, np.clip(make_motor_sound(seconds=5, seed=3) * 60, -1, 1)])

    assert train_detector(cli, "a.wav")["clips"] == 30


@pytest.mark.parametrize("classes", [(1, -1), ("healthy", "worn")])
def test_fit_predict_learns_only_what_y_calls_normal(classes):
    X, y = np.r_[GOOD, BAD].reshape(50, -1), np.repeat(classes, [30, 20])

    assert Detector(rate_hz=RATE_HZ).fit_predict(X, y).tolist() == [1] * 30 + [-1] * 20


def test_codes_that_could_mean_either_are_refused():
    with pytest.raises(InputError, match="name one with `normal`"):
        Detector(rate_hz=RATE_HZ).fit(np.r_[GOOD, BAD].reshape(50, -1), np.repeat([0, 1], [30, 20]))


@pytest.mark.parametrize(
    ("columns", "options"),
    [({"Result": ["OK", "NOK"]}, []), ({"is_anomaly": [0, 1]}, ["--normal", "0"]), ({"operator": ["A", "B"]}, [])],
)
def test_unlabelled_table_excludes_faults_named_by_columns_or_directories(cli, tmp_path, columns, options):
    directories = ["pass", "fail"] if "operator" in columns else ["in", "in"]
    paths = [
        save_recording(tmp_path / directories[0] / "a.wav", GOOD),
        save_recording(tmp_path / directories[1] / "b.wav", BAD),
    ]
    pd.DataFrame({"path": paths} | columns).to_csv("t.csv", index=False)

    assert train_detector(cli, "t.csv", *options)["clips"] == 30


@pytest.mark.parametrize(
    "columns", [{"fault": ["none", "bearing"]}, {"is_anomaly": [0, 1]}, {"a": ["OK", "NOK"], "b": ["fail", "pass"]}]
)
def test_ambiguous_columns_require_the_normal_option(cli, tmp_path, columns):
    paths = [save_recording(tmp_path / "a.wav", GOOD), save_recording(tmp_path / "b.wav", BAD)]
    pd.DataFrame({"path": paths} | columns).to_csv("t.csv", index=False)

    refused = cli("train", "detector", "t.csv", "-o", "m.ear")

    assert (refused.code, "--normal" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("names", "normal"),
    [("0/a 0/b 1/a 1/b", "0"), ("H_1 H_2 IR_1 IR_2", "H"), ("pump_ok_1 pump_ok_2 pump_fault_1 fan_fault", "pump_ok")],
)
def test_coded_classes_require_the_normal_option(cli, tmp_path, names, normal):
    for name, samples in zip(names.split(), [GOOD, make_motor_sound(seconds=10, seed=1), BAD, BAD]):
        save_recording(tmp_path / f"in/{name}.wav", samples)

    assert "--normal" in cli("train", "detector", "in", "-o", "m.ear").err
    assert train_detector(cli, "in", "--normal", normal)["clips"] == 40
