import numpy as np
import pytest
from scipy.signal import butter, sosfilt
from sounds import convert_with_ffmpeg, make_noise, make_tone, save_recording

from machinear import Audio, Detector, InputError, read

SAMPLE_RATE_HZ = 48_000


def make_hiss(duration_s, seed):
    return make_noise(duration_s, SAMPLE_RATE_HZ, seed=seed)


def make_rumble(duration_s, seed):
    """Return noise whose spectrum falls by 70 dB towards the top of the band."""
    return sosfilt(
        butter(2, 300, fs=SAMPLE_RATE_HZ, output="sos"), make_noise(duration_s, SAMPLE_RATE_HZ, 0.9, seed)
    ) + make_noise(duration_s, SAMPLE_RATE_HZ, 5e-5, seed)


@pytest.fixture(scope="module")
def models():
    return {
        make_sound: Detector().fit(Audio(make_sound(40, 0), SAMPLE_RATE_HZ)).model_
        for make_sound in (make_hiss, make_rumble)
    }


@pytest.fixture
def transcode(tmp_path, program):
    def write_transcoded(samples, name, options=""):
        return convert_with_ffmpeg(
            program("ffmpeg"),
            save_recording(tmp_path / "original.wav", samples, SAMPLE_RATE_HZ),
            tmp_path / name,
            options,
        )

    return write_transcoded


def get_labels(rows):
    return {row["label"] for row in rows}


@pytest.mark.parametrize("hz", [5000, 15_000])
def test_tone_above_machine_roll_off_is_detected(models, hz):
    sound = make_rumble(3, 1)

    assert get_labels(models[make_rumble].predict(Audio(sound, SAMPLE_RATE_HZ))) == {"normal"}
    assert get_labels(
        models[make_rumble].predict(Audio(sound + make_tone(hz, 3, SAMPLE_RATE_HZ, 0.01), SAMPLE_RATE_HZ))
    ) == {"anomalous"}


@pytest.mark.parametrize(
    ("make_sound", "name", "options", "message"),
    [
        (make_hiss, "a.mp3", "-b:a 128k", "holds nothing above 20"),
        (make_hiss, "a.wav", "-af aresample=16000 -ar 48000", "holds nothing above [78]"),
        (make_rumble, "a.mp3", "-b:a 64k", "(holds nothing above|is saved as mp3 at 64 kb/s)"),
        (make_rumble, "a.wav", "-c:a adpcm_ima_wav", "is saved as adpcm_ima_wav"),
        (make_rumble, "a.wav", "-c:a pcm_u8", "is saved as pcm_u8"),
    ],
    ids=["mp3-128k", "resampled", "mp3-64k", "adpcm", "8-bit"],
)
def test_healthy_sound_with_other_encoding_is_rejected_by_name(models, transcode, make_sound, name, options, message):
    with pytest.raises(InputError, match=rf"{name} {message}.*Use the original"):
        models[make_sound].predict(transcode(make_sound(3, 1), name, options))


def test_stream_recovers_after_low_pass_sound(models, transcode):
    stream = models[make_hiss].stream(SAMPLE_RATE_HZ, live=True)

    rows = stream.push(np.r_[read(transcode(make_hiss(3, 1), "a.mp3", "-b:a 64k"), 0, 2).samples, make_hiss(1, 2)])

    assert [(row["label"], row["cause"]) for row in rows] == [("unknown", "compressed")] * 2 + [("normal", "")]


def test_tone_in_compressed_file_is_anomalous(models, transcode):
    rows = models[make_hiss].predict(
        transcode(make_hiss(3, 1) + make_tone(5000, 3, SAMPLE_RATE_HZ, 0.05), "a.mp3", "-b:a 128k")
    )

    assert {(row["label"], row["cause"]) for row in rows} == {("anomalous", "tone")}


def test_band_with_sharp_upper_edge_is_anomalous(models):
    spectrum = np.fft.rfft(make_hiss(3, 1))
    hz = np.fft.rfftfreq(3 * SAMPLE_RATE_HZ, 1 / SAMPLE_RATE_HZ)
    gains = np.select([hz > 20_800, hz > 17_000], [0.3, 5], 1)

    assert get_labels(models[make_hiss].predict(Audio(np.fft.irfft(spectrum * gains), SAMPLE_RATE_HZ))) == {"anomalous"}


def test_codec_from_training_does_not_mask_fault(transcode):
    model = Detector().fit(transcode(make_rumble(40, 0), "learned.wav", "-c:a pcm_mulaw")).model_
    leak = sosfilt(
        butter(8, [4000, 9000], "band", fs=SAMPLE_RATE_HZ, output="sos"), make_noise(3, SAMPLE_RATE_HZ, 0.02)
    )

    assert get_labels(model.predict(transcode(make_rumble(3, 1), "a.wav", "-c:a pcm_mulaw"))) == {"normal"}
    assert get_labels(model.predict(transcode(make_rumble(3, 1) + leak, "b.wav", "-c:a pcm_mulaw"))) == {"anomalous"}


def test_model_of_resampled_sound_accepts_originals(transcode):
    model = Detector().fit(transcode(make_hiss(40, 0), "a.wav", "-ar 16000")).model_

    assert get_labels(model.predict(Audio(make_hiss(4, 1), SAMPLE_RATE_HZ))) == {"normal"}


def test_predict_applies_threshold_and_lists_unknown_causes(models, cli, tmp_path):
    models[make_hiss].save(tmp_path / "m.ear")
    save_recording(
        tmp_path / "a.wav",
        np.r_[make_hiss(2, 1) + make_tone(5000, 2, SAMPLE_RATE_HZ, 0.05), np.zeros(3 * SAMPLE_RATE_HZ)],
        SAMPLE_RATE_HZ,
    )

    default_output, lenient = (
        cli("predict", "m.ear", "a.wav", "-o", "o.csv", *options).out for options in ([], ["--threshold", 500])
    )

    assert "anomalous" in default_output
    assert "anomalous" not in lenient
    assert "Unknown: no signal (3)" in default_output
