import numpy as np
import pytest

from machinear.dsp.order_tracking import resample_by_angle, track_orders_tacholess
from machinear.dsp.spectra import compute_power_spectrum

TIMES_S = np.arange(48_000) / 8000
NOISE = np.random.default_rng(0).standard_normal(len(TIMES_S))


def simulate_machine(speed_hz):
    revolutions = np.cumsum(speed_hz) / 8000
    return sum(np.sin(2 * np.pi * order * revolutions) for order in (1, 2, 5, 31)) + NOISE


@pytest.mark.parametrize("order", [1, 30, 110])
def test_sweep_becomes_tone_at_mean_speed(order):
    sweep = np.sin(2 * np.pi * order * (20 * TIMES_S + 10 / 12 * TIMES_S**2))

    resampled = resample_by_angle(sweep.astype(np.float32), np.array([20.0, 30.0]))

    assert resampled[500:-500] == pytest.approx(np.sin(2 * np.pi * order * 25 * TIMES_S)[500:-500], abs=0.01)


@pytest.mark.parametrize(
    "speed_hz",
    [np.linspace(22, 28.6, 48_000), 25 + 1.5 * np.sin(TIMES_S), np.interp(TIMES_S, [2, 4], [28, 24])],
    ids=["run-up", "oscillation", "step down"],
)
def test_speed_is_tracked_despite_louder_fixed_tones(speed_hz):
    fixed_tones = 3 * np.sin(2 * np.pi * 100 * TIMES_S) + 2 * np.sin(2 * np.pi * 1234 * TIMES_S)

    tracked = track_orders_tacholess((simulate_machine(speed_hz) + fixed_tones).astype(np.float32), 8000 / 25)

    line_bin = round(31 * speed_hz.mean() * 6)
    power = compute_power_spectrum(tracked.samples)[line_bin - 5 : line_bin + 6]
    assert tracked.max_speed / tracked.min_speed == pytest.approx(speed_hz.max() / speed_hz.min(), rel=0.01)
    assert np.convolve(power, np.ones(3)).max() > 0.9 * 0.5


@pytest.mark.parametrize(
    "samples",
    [NOISE, simulate_machine(np.full(len(TIMES_S), 25)), np.zeros(48_000), NOISE[:999]],
    ids=["noise", "constant speed", "silence", "too short"],
)
def test_stationary_signal_is_not_tracked(samples):
    assert track_orders_tacholess(samples.astype(np.float32), 8000 / 25) is None
