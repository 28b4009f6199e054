import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal
from scipy.ndimage import uniform_filter1d
from sounds import RATE_HZ, compute_band_levels, make_noise, make_tone

from machinear.dsp.lines import estimate_noise_floor, find_lines, find_significant_lines
from machinear.dsp.spectra import (
    compute_mean_spectrum,
    compute_mel_edges,
    compute_moving_mean,
    compute_power_spectrum,
    find_fast_length,
    get_window,
    resample,
    split_frames,
)


@given(st.integers(1, 60), st.integers(1, 90))
def test_moving_mean_matches_scipy(count, size):
    values = np.random.default_rng(0).normal(size=(2, count))

    assert compute_moving_mean(values, size) == pytest.approx(uniform_filter1d(values, size | 1, mode="nearest"))


def test_moving_mean_is_accurate_after_large_value():
    assert compute_moving_mean(np.float32([1e12, 0, 0, 0, 1e-6, 1e-6, 1e-6]), 3)[-2] == pytest.approx(1e-6)


@given(st.integers(1, 20), st.integers(1, 30), st.integers(1, 2))
def test_split_frames_matches_numpy_sliding_windows(size, hop, stride):
    values = np.arange(120.0).reshape(3, 40)[:, ::stride]

    assert np.array_equal(split_frames(values, size, hop), sliding_window_view(values, size, axis=-1)[:, ::hop])


def test_tone_has_textbook_power_in_its_band():
    [[below, inside, above]] = compute_band_levels(make_tone(1234.5, 1, 48_000)[None], 48_000, [500, 1000, 2000, 4000])

    assert inside == pytest.approx(10 * np.log10(0.2**2 / 2), abs=0.01)
    assert max(below, above) < inside - 80


def test_mean_spectrum_matches_scipy_welch():
    _, density = signal.welch(make_noise(), RATE_HZ, nperseg=512, detrend=False)

    assert compute_mean_spectrum(make_noise(), 512)[1:-1] == pytest.approx(density[1:-1] * RATE_HZ / 512, rel=1e-3)


def test_window_matches_scipy():
    assert get_window(64, "blackmanharris") == pytest.approx(signal.get_window("blackmanharris", 64), abs=1e-6)


def test_mel_edges_match_librosa():
    librosa = pytest.importorskip("librosa")

    assert compute_mel_edges(20, 8000, 30) == pytest.approx(librosa.mel_frequencies(30, fmin=20, fmax=8000, htk=True))


def test_resample_preserves_tone_just_below_new_nyquist_frequency():
    assert resample(make_tone(23_700, 1, 96_000), 96_000, 48_000) == pytest.approx(
        make_tone(23_700, 1, 48_000), abs=1e-4
    )


@given(st.integers(1, 3000))
def test_fast_length_is_largest_7_smooth_number(limit):
    assert find_fast_length(limit) == max(n for n in range(1, limit + 1) if 210**12 % n == 0)


@given(st.floats(200, 3000))
def test_line_frequency_and_power_are_interpolated(hz):
    samples = np.sin(2 * np.pi * hz * np.arange(2000) / 8000) + np.random.default_rng(0).normal(0, 0.01, 2000)
    power = compute_power_spectrum(samples)

    lines = find_lines(power, estimate_noise_floor(power, 96), 4.0, min_db=20, low_hz=0, max_count=1)

    assert lines.hz[0] == pytest.approx(hz, abs=0.05)
    assert lines.power[0] == pytest.approx(0.5, rel=0.03)


@pytest.mark.parametrize("average_count", [1, 2, 8])
def test_noise_has_under_one_significant_line_per_1000_bins(average_count):
    power = compute_power_spectrum(np.random.default_rng(0).normal(size=(average_count, 100_000))).mean(axis=0)

    assert len(find_significant_lines(power, 1.0, average_count).hz) < len(power) / 1000
