"""The spectral views, against analytic values and invariances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone

from machinear.features.cache import enable_feature_cache, extract_cached
from machinear.features.spectral import SpectralFeatures, compute_band_centers

ALL_VIEWS = ("level", "fine", "detail", "harmonics", "pulsing", "rattle", "lines", "knocks")
EXTRACTOR = SpectralFeatures.from_max_hz(7500, ALL_VIEWS)


def extract_views(samples, rate_hz=RATE_HZ):
    [values] = EXTRACTOR(samples[None], rate_hz)
    return {name: values[columns] for name, columns in EXTRACTOR.columns.items()}


@pytest.mark.parametrize("duration_s", [1, 7.3], ids="{} s".format)
def test_level_of_white_noise_equals_its_density(duration_s):
    expected_db = 10 * np.log10(0.05**2 / (RATE_HZ / 2))

    assert np.median(extract_views(make_noise(duration_s))["level"]) == pytest.approx(expected_db, abs=0.4)


@pytest.mark.parametrize("name", ALL_VIEWS)
def test_view_is_invariant_to_sample_rate(name):
    samples = make_motor_sound()[:RATE_HZ]

    resampled = extract_views(signal.resample(samples, 44_100), 44_100)

    assert resampled[name] == pytest.approx(extract_views(samples)[name], abs=0.1)


@pytest.mark.parametrize("name", ALL_VIEWS)
def test_only_level_views_follow_the_gain(name):
    samples = make_motor_sound()[:RATE_HZ]

    difference_db = extract_views(10 * samples)[name] - extract_views(samples)[name]

    assert difference_db == pytest.approx(20 if name in ("level", "fine") else 0, abs=0.05)


def test_lines_peak_at_the_modulation_frequency():
    lines = extract_views(make_noise(2) * (1 + make_tone(107, 2, level=0.5)))["lines"]

    assert compute_band_centers(EXTRACTOR.lines_hz)[lines.argmax()] == pytest.approx(107, rel=0.04)


def test_knocks_peak_in_the_band_of_an_impact():
    samples = make_noise(10)
    samples[70_000:70_160] += make_tone(3300, 0.01, level=0.4)

    assert EXTRACTOR.wide_hz[extract_views(samples)["knocks"].argmax()] == 2750


@given(st.integers(1, 400), st.sampled_from([200, 1000, 44_100]), st.sampled_from([0.0, 1e-8, 1.0]))
def test_views_are_finite_for_any_length_rate_and_level(length, rate_hz, level):
    pieces = level * np.random.default_rng(0).standard_normal((2, length), np.float32)

    assert np.isfinite(SpectralFeatures.from_max_hz(rate_hz / 2, ALL_VIEWS)(pieces, rate_hz)).all()


def test_cache_extracts_only_new_pieces():
    pieces = make_motor_sound()[: 3 * RATE_HZ].reshape(3, -1)
    batch_sizes = []

    def extract_features(batch, rate_hz):
        batch_sizes.append(len(batch))
        return EXTRACTOR(batch, rate_hz)

    with enable_feature_cache():
        extract_cached(extract_features, pieces[:2], RATE_HZ)
        values = extract_cached(extract_features, pieces, RATE_HZ)

    assert batch_sizes == [2, 1]
    assert values == pytest.approx(EXTRACTOR(pieces, RATE_HZ), abs=1e-3)
