"""The speed estimator, on signals whose lines are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from machinear.analysis.speed import LineSet, rank_speeds, select_speed
from machinear.dsp.lines import find_significant_lines
from machinear.dsp.spectra import compute_power_spectrum

RATE_HZ = 4000
TIMES_S = np.arange(8 * RATE_HZ) / RATE_HZ


def rank_tones(tones_hz, stated_hz=None, seed=0):
    noise = np.random.default_rng(seed).standard_normal(len(TIMES_S))
    power = compute_power_spectrum(noise + sum(np.sin(2 * np.pi * hz * TIMES_S) for hz in tones_hz))
    line_set = LineSet(find_significant_lines(power, 1 / 8, 1), 1 / 8, RATE_HZ / 2)
    return rank_speeds([line_set], 2, 500, stated_hz and (0.98 * stated_hz, 1.02 * stated_hz))


def list_harmonics(hz, orders=range(1, 7)):
    return [order * hz for order in orders]


@given(st.floats(10.5, 24))
def test_harmonic_series_gives_its_fundamental(hz):
    assert rank_tones(list_harmonics(hz))[0].hz == pytest.approx(hz, rel=1e-3)


@pytest.mark.parametrize("mains_hz", [50, 49.96, 60, 60.03])
def test_mains_hum_does_not_confirm_synchronous_speed(mains_hz):
    candidates = rank_tones(list_harmonics(mains_hz, range(1, 9)), stated_hz=round(mains_hz) / 2)

    assert select_speed(candidates) is None


@pytest.mark.parametrize(("mains_hz", "pole_pairs"), [(50, 1), (50, 2), (60, 2), (60, 3)])
@pytest.mark.parametrize("slip", [0.01, 0.03, 0.055])
def test_slipping_shaft_is_selected_beside_mains_hum(mains_hz, pole_pairs, slip):
    synchronous_hz = mains_hz / pole_pairs
    shaft_hz = synchronous_hz * (1 - slip)

    selected = select_speed(rank_tones(list_harmonics(shaft_hz, (1, 2, 3)) + list_harmonics(mains_hz), synchronous_hz))

    assert selected.hz == pytest.approx(shaft_hz, rel=1e-3)
    assert selected.is_predicted


@pytest.mark.parametrize("ratio", [1 / 3, 1 / 2, 2 / 3, 2], ids=["third", "half", "two thirds", "double"])
def test_stated_fraction_or_multiple_loses_to_true_speed(ratio):
    selected = select_speed(rank_tones(list_harmonics(37.3, range(1, 11)), stated_hz=37.3 * ratio))

    assert selected.hz == pytest.approx(37.3, rel=1e-3)
    assert not selected.is_predicted


def test_blade_pass_series_is_attributed_to_its_shaft():
    candidate = select_speed(rank_tones(list_harmonics(23.3, (1, 2, 3)) + list_harmonics(7 * 23.3, range(1, 9))))

    assert candidate.hz == pytest.approx(23.3, rel=1e-3)
    assert {1, 7, 14} <= candidate.orders


def test_shaft_outranks_longer_series_of_bearing_defect():
    candidates = rank_tones(list_harmonics(14.3, range(1, 5)) + list_harmonics(3.585 * 14.3, range(1, 11)))

    assert [candidate.hz for candidate in candidates[:2]] == pytest.approx([14.3, 3.585 * 14.3], rel=1e-3)


def test_two_equally_supported_shafts_give_no_selection():
    candidates = rank_tones(list_harmonics(23.3) + list_harmonics(33.7))

    assert sorted(candidate.hz for candidate in candidates[:2]) == pytest.approx([23.3, 33.7], rel=1e-3)
    assert select_speed(candidates) is None


@pytest.mark.parametrize("stated_hz", [None, 30])
def test_noise_gives_no_selection(stated_hz):
    assert not any(select_speed(rank_tones([], stated_hz, seed)) for seed in range(20))
