import numpy as np
import pytest
from scipy.signal import butter, sosfilt
from sounds import convert_with_ffmpeg, make_noise, make_tone, save_recording

from machinear import Audio, InputWarning, read
from machinear.dsp.quality import compute_coarse_spectrum, estimate_bandwidth_hz, is_dead, quantize_to_pcm
from machinear.io.clips import resolve_clips
from machinear.tasks.examples import Examples

RATE_HZ = 48_000


def measure_bandwidth_hz(audio):
    return estimate_bandwidth_hz(compute_coarse_spectrum(audio.samples), audio.rate_hz)


@pytest.mark.parametrize(("corner_hz", "order"), [(100, 2), (500, 4), (500, 8), (500, 16), (2000, 8), (4000, 8)])
def test_natural_roll_off_is_not_a_cutoff(tmp_path, corner_hz, order):
    samples = sosfilt(butter(order, corner_hz, fs=RATE_HZ, output="sos"), make_noise(2, RATE_HZ, 0.2))

    assert measure_bandwidth_hz(read(save_recording(tmp_path / "a.wav", samples, RATE_HZ))) == RATE_HZ / 2


def test_real_compressor_keeps_full_bandwidth(data):
    assert Examples(resolve_clips(data / "healthy/compressor/train.csv")).top_hz == 24_000


@pytest.mark.parametrize(
    ("name", "options", "edge_hz"),
    [("b.mp3", "-cutoff 15000", 15_000), ("b.m4a", "-cutoff 11000", 11_000), ("b.wav", "-af aresample=8000", 4000)],
    ids=["mp3", "aac", "resampled"],
)
def test_codec_or_resampler_cutoff_is_detected(tmp_path, program, name, options, edge_hz):
    encoded_path = convert_with_ffmpeg(
        program("ffmpeg"),
        save_recording(tmp_path / "a.wav", make_noise(2, RATE_HZ), RATE_HZ),
        tmp_path / name,
        f"{options} -ar {RATE_HZ}",
    )

    assert measure_bandwidth_hz(read(encoded_path)) == pytest.approx(edge_hz, rel=0.04)


def test_flat_band_ends_before_resampler_roll_off_unless_max_hz_is_given(tmp_path, program):
    wide = save_recording(tmp_path / "a.wav", make_noise(20, RATE_HZ), RATE_HZ)
    narrow = convert_with_ffmpeg(program("ffmpeg"), wide, tmp_path / "b.wav", "-af aresample=16000 -ar 48000")
    power = compute_coarse_spectrum(read(narrow).samples)

    flat_bin = round(Examples(resolve_clips(narrow)).flat_hz / RATE_HZ * 1024)

    assert flat_bin * RATE_HZ / 1024 > 6500
    assert 10 * np.log10(power[flat_bin - 8 : flat_bin].mean() / power[10:100].mean()) > -2
    with pytest.warns(InputWarning, match="nothing above"):
        assert Examples(resolve_clips(narrow), max_hz=20_000).flat_hz == 20_000


def test_max_hz_limits_band():
    examples = Examples(resolve_clips(Audio(make_noise(20, RATE_HZ), RATE_HZ)), max_hz=8000)

    assert (examples.top_hz, examples.flat_hz) == (8000, 7200)


def test_quiet_pcm_is_dead_but_small_physical_values_are_not():
    quiet = make_noise(level=1e-6)
    pieces = np.stack(
        [quiet, quantize_to_pcm(quiet), np.rint(quiet * 2e5) / 32768, np.full_like(quiet, 1e-7), make_tone(50)]
    )

    assert is_dead(pieces).tolist() == [False, True, True, True, False]


def test_clipped_pieces_are_dropped_on_request():
    samples = make_noise(10)
    samples[16_000:48_000] = np.clip(samples[16_000:48_000] * 20, -1, 1)
    examples = Examples(resolve_clips(Audio(samples, 16_000)), piece_s=1, drop_clipped=True)

    with pytest.warns(InputWarning, match="2 of 10 clips are clipped"):
        examples.extract_features(lambda pieces, _: pieces[:, :1])

    assert [piece.start_s for piece in examples.pieces] == [0, *range(3, 10)]
