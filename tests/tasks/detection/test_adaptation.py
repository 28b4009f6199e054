import json
from pathlib import Path

import pytest
from sounds import RATE_HZ, apply_filter, get_label_fraction, make_motor_sound, save_recording

import machinear
from machinear import Audio, InputError
from machinear.simulate.motor import motor

CHANGES = {
    "state": lambda fault, seconds, seed: motor(fault, seconds, rate_hz=RATE_HZ, rpm=900, seed=seed).samples,
    "microphone": lambda *how: apply_filter(make_motor_sound(*how), lambda hz: 1 + 2 / (1 + ((hz - 1200) / 400) ** 2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_half_a_minute_teaches_a_new_normal_and_keeps_the_old_one_and_its_faults(cli, tmp_path, model, change):
    sound = CHANGES[change]
    model.save(tmp_path / "old.ear")
    save_recording(tmp_path / "new.wav", sound("healthy", 30, 1))

    figures = json.loads(cli("adapt", "old.ear", "new.wav", "-o", "new.ear", "--json").out)

    taught = machinear.load("new.ear")
    assert get_label_fraction("normal", model.predict(sound("healthy", 10, 2), rate_hz=RATE_HZ)) == 0
    for make in (sound, make_motor_sound):
        assert get_label_fraction("normal", taught.predict(make("healthy", 10, 2), rate_hz=RATE_HZ)) == 1
        assert get_label_fraction("anomalous", taught.predict(make("bearing", 10, 3), rate_hz=RATE_HZ)) >= 0.9
    assert figures["the new sound, held out"] == {"pieces": 30, "before": 1, "after": pytest.approx(0, abs=0.04)}
    assert figures["its old normal sound"]["after"] <= figures["its old normal sound"]["before"]


@pytest.mark.filterwarnings("ignore:.*not labelled normal")
def test_it_refuses_to_learn_sound_that_would_hide_a_known_fault(model):
    sounds = [Audio(make_motor_sound("bearing", 30, seed), RATE_HZ) for seed in (1, 2)]

    with pytest.raises(InputError, match="the faults labelled 'faulty' would pass"):
        machinear.adapt(model, sounds, ["healthy", "faulty"])


def test_silence_teaches_nothing(model):
    with pytest.raises(InputError, match="only 0 usable pieces"):
        machinear.adapt(model, Audio(make_motor_sound(seconds=30) * 0, RATE_HZ))


def test_format_1_detector_cannot_adapt(cli, tmp_path):
    save_recording(tmp_path / "new.wav", make_motor_sound(seconds=30))

    done = cli("adapt", Path(__file__).parents[2] / "released/1/detector.ear", "new.wav", "-o", "new.ear")

    assert (done.code, "Train again" in done.err) == (2, True)


@pytest.mark.filterwarnings("ignore:.*too few to promise")
def test_fitted_estimator_supplies_the_rate_of_arrays():
    detector, slower = (
        machinear.Detector(rate_hz=RATE_HZ).fit(make_motor_sound(seconds=30)),
        CHANGES["state"]("healthy", 30, 1),
    )

    assert machinear.adapt(detector, slower).figures["the new sound, held out"]["pieces"] == 30
    assert [row["verdict"] for row in machinear.inspect(detector, [make_motor_sound(seed=2), slower])] == [
        "pass",
        "fail",
    ]
