import json

import numpy as np
import pytest
from scipy.stats import binom, binomtest
from sounds import make_motor_sound, make_noise, save_recording

from machinear.tasks.detection.units import compute_binomial_quantile


@pytest.fixture
def production_line(cli, tmp_path, model):
    model.save(tmp_path / "m.ear")
    for n in range(5):
        save_recording(tmp_path / f"units/pass/{n}.wav", make_motor_sound(seconds=4, seed=20 + n))
    for n in range(3):
        save_recording(tmp_path / f"units/fail/{n}.wav", make_motor_sound("bearing", 4, 40 + n))


def test_each_unit_gets_one_verdict_and_any_non_pass_exits_3(cli, tmp_path, production_line):
    save_recording(tmp_path / "odd/a off.wav", make_noise(4, level=0.0008))
    save_recording(tmp_path / "odd/b brief.wav", make_motor_sound(seconds=0.2))
    (tmp_path / "odd/c broken.wav").write_text("no sound")
    save_recording(tmp_path / "late.wav", np.r_[make_motor_sound(seconds=8, seed=3), make_motor_sound("bearing", 2, 4)])

    for inputs, code, verdicts in [
        ("units/pass", 0, ["pass"] * 5),
        ("units/fail", 3, ["fail"] * 3),
        ("odd", 3, ["unknown"] * 3),
        ("late.wav", 3, ["fail"]),
    ]:
        done = cli("inspect", "m.ear", inputs, "--json")
        assert (done.code, [row["verdict"] for row in json.loads(done.out)]) == (code, verdicts)
    assert cli("inspect", "m.ear", "units/fail", "--threshold", 50).code == 0
    assert "fail/0.wav" in cli("inspect", "m.ear", "units").out


def test_evaluate_gives_the_escapes_and_false_rejects_that_inspect_would(cli, production_line):
    [figures] = json.loads(cli("evaluate", "m.ear", "units", "--json").out)["recipes"]

    assert len(figures["units"]) > 1
    for entry in figures["units"]:
        out = cli("inspect", "m.ear", "units", "--json", "--threshold", entry["threshold"]).out
        verdicts = [row["verdict"] for row in json.loads(out)]
        assert (entry["escapes"], entry["false_rejects"]) == (verdicts[:3].count("pass"), verdicts[3:].count("fail"))
        assert entry["escape_interval"] == pytest.approx(tuple(binomtest(entry["escapes"], 3).proportion_ci()))


@pytest.mark.parametrize("count", [1, 2, 10, 60, 3600])
def test_a_long_recording_is_allowed_the_flags_that_chance_gives(count):
    assert compute_binomial_quantile(count) == binom.ppf(0.99 - 1e-9, count, 0.01)


def test_a_perfect_score_on_three_bad_units_comes_with_its_interval(cli, production_line):
    done = cli("evaluate", "m.ear", "units")

    assert "100.0% (29-100%)" in done.out  # 0.025 ** (1 / 3) is 0.29.
    assert "only 3 recordings" in " ".join((done.out + done.err).split())
