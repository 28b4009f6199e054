import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

from machinear import Audio, Classifier, InputError, load, read
from machinear.io.channels import ChannelSelector, DefaultChannel, select_channel
from machinear.io.clips import resolve_clips
from machinear.io.parallel import select_common_channel

FAULTS = ("healthy", "bearing")


def simulate_room_and_machine(fault, room_db, seed=0, duration_s=4):
    """Return the machine on channel 2, and on channel 1 room noise that is `room_db` louder."""
    machine = make_motor_sound(fault, duration_s, seed)
    return np.column_stack([make_noise(duration_s, level=machine.std() * 10 ** (room_db / 20), seed=seed), machine])


def get_labels(rows):
    return {row["label"] for row in rows}


@pytest.mark.parametrize(
    "gains", [(0, 1), (1, -1), (0.001, 1), (0,) * 11 + (1,)], ids=["dead", "inverted", "faint", "last_of_twelve"]
)
def test_default_channel_has_the_signal(tmp_path, gains):
    wavfile.write(tmp_path / "a.wav", RATE_HZ, np.outer(make_tone(440), gains).astype(np.float32))

    assert np.array_equal(read(tmp_path / "a.wav").samples, make_tone(440))


def test_other_channel_replaces_one_that_fails(tmp_path):
    stereo = np.stack([make_noise(30), make_noise(30, seed=1)], axis=1)
    stereo[10 * RATE_HZ :, 0] = 0

    assert read(save_recording(tmp_path / "a.wav", stereo), 25).samples.std() == pytest.approx(0.05, rel=0.05)


def test_channel_is_selected_by_number(tmp_path):
    path = save_recording(tmp_path / "a.wav", np.stack([make_tone(100), make_tone(200, level=0.1)], axis=1))

    assert read(path, channel=2).samples == pytest.approx(make_tone(200, level=0.1), abs=1e-4)


@pytest.mark.parametrize(
    ("channel_count", "channel", "message"),
    [(2, 3, "no channel 3"), (2, "left", r"no channel 'left'\. Its channels are 1 to 2"), (1, 2, "no channel 2")],
    ids=["number", "name", "mono"],
)
def test_missing_channel_is_rejected(tmp_path, channel_count, channel, message):
    path = save_recording(tmp_path / "a.wav", np.outer(make_noise(), np.ones(channel_count)))

    with pytest.raises(InputError, match=message):
        read(path, channel=channel)


@pytest.mark.parametrize(("room_db", "options"), [(0, ["--channel", 2]), (-11, [])], ids=["explicit", "by_level"])
def test_model_uses_its_training_channel_in_every_interface(cli, tmp_path, room_db, options):
    for fault in FAULTS:
        # On its own, the first file would select the other channel.
        for seed, extra_db in enumerate([2, 0, 0]):
            save_recording(
                tmp_path / f"in/{fault}/{seed}.wav", simulate_room_and_machine(fault, room_db + extra_db, seed)
            )
    assert cli("train", "classifier", "in", "-o", "m.ear", *options).code == 0
    model = load(tmp_path / "m.ear")
    stereo = simulate_room_and_machine("bearing", -3, 7)
    save_recording(tmp_path / "test.wav", stereo)
    stream = model.stream(RATE_HZ)

    assert model.card()["channel"] == 2
    assert get_labels(json.loads(cli("predict", "m.ear", "test.wav", "--json").out)) == {"bearing"}
    assert get_labels(stream.push(stereo) + stream.finish()) == {"bearing"}
    assert get_labels(model.predict(Audio(stereo, RATE_HZ))) == {"bearing"}
    assert get_labels(model.predict(Audio(stereo[:, 1], RATE_HZ))) == {"bearing"}
    assert get_labels(model.predict(Audio(stereo, RATE_HZ), channel=1)) == {"unknown"}
    assert get_labels(model.predict(Audio(stereo * [1, 0], RATE_HZ))) == {"unknown"}


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([(1, 0), (0, 1)] * 2, None), ([(0.2, 1), (0.25, 1), (0.3, 1), (0.35, 1)], DefaultChannel(2))],
    ids=["mixed_wiring", "same_wiring"],
)
def test_common_channel_requires_consistent_wiring(tmp_path, gains, expected):
    for index, channel_gains in enumerate(gains):
        save_recording(tmp_path / f"{index}.wav", np.outer(make_noise(), channel_gains))

    assert select_common_channel(resolve_clips(tmp_path), None) == expected


@pytest.mark.parametrize("block_length", [160, 1600, 70_000])
def test_stream_matches_file_when_first_block_is_misleading(block_length):
    model = Classifier(rate_hz=RATE_HZ).fit([make_motor_sound(fault, 6) for fault in FAULTS], FAULTS).model_
    stereo = simulate_room_and_machine("bearing", -40, duration_s=7)
    stereo[:2000, 1] = 0
    stream = model.stream(RATE_HZ)

    blocks = np.split(stereo, range(block_length, len(stereo), block_length))
    rows = [row for block in blocks for row in stream.push(block)] + stream.finish()

    assert [{"path": None} | row for row in rows] == model.predict(Audio(stereo, RATE_HZ))
    assert rows[-1]["label"] == "bearing"


@given(st.lists(st.integers(0, 2400), max_size=8), st.lists(st.tuples(*[st.integers(0, 2400)] * 3), max_size=3))
def test_selection_is_independent_of_block_sizes(boundaries, silences):
    frames = make_noise(7200, 1).reshape(-1, 3) * np.float32([0.1, 1, 1])
    for start, stop, channel in silences:
        frames[start:stop, channel % 3] = 0
    selector = ChannelSelector(300)

    parts = [selector.feed(block) for block in np.split(frames, sorted(boundaries))]

    assert np.array_equal(np.concatenate([*parts, selector.finish()]), select_channel(frames, 300))


def test_stream_rejects_transposed_block():
    stream = load(Path(__file__).parents[1] / "released/1/segmenter.ear").stream(RATE_HZ)

    with pytest.raises(InputError, match=r"\(frames, channels\).*\(2, 64\)"):
        stream.push(np.zeros((2, 64)))
