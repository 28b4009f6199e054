import numpy as np
import pytest

from machinear.core import InputError
from machinear.dsp.tacho import estimate_tachometer_speed

RATE_HZ = 16_000
TIMES_S = np.arange(10 * RATE_HZ) / RATE_HZ
RPM = 1200 + 60 * TIMES_S
TURNS = (1200 * TIMES_S + 30 * TIMES_S**2) / 60
PULSES = 1.0 * (TURNS % 1 < 0.1)
PROBE_TIMES_S = np.linspace(0.5, 9.5, 200)
EXPECTED_RPM = 1200 + 60 * PROBE_TIMES_S
WAVEFORMS = {
    "square": lambda cycles: 1.0 * (cycles % 1 < 0.5),
    "narrow_inverted": lambda cycles: 5 - 5.0 * (cycles % 1 < 0.04),
    "inductive_pickup": lambda cycles: np.sin(2 * np.pi * cycles) * (RPM / 1200) ** 2,
    "ac_coupled": lambda cycles: np.exp(-40 * (cycles % 1)) - np.exp(-40 * ((cycles - 0.3) % 1)),
}


def make_noise(seed=0):
    return 0.01 * np.random.default_rng(seed).standard_normal(len(TIMES_S))


def make_hum(mains_hz, amplitudes=(1,)):
    harmonics = enumerate(amplitudes, 1)
    return sum(amplitude * np.sin(2 * np.pi * order * mains_hz * TIMES_S) for order, amplitude in harmonics)


def estimate_rpm(samples, pulses_per_turn=1):
    return estimate_tachometer_speed([samples + make_noise()], RATE_HZ, pulses_per_turn).interpolate_rpm(PROBE_TIMES_S)


@pytest.mark.parametrize("pulses_per_turn", [1, 12])
@pytest.mark.parametrize("waveform", WAVEFORMS)
def test_run_up_is_tracked_for_any_waveform(waveform, pulses_per_turn):
    blocks = np.array_split(WAVEFORMS[waveform](pulses_per_turn * TURNS) + make_noise(), 37)

    speed = estimate_tachometer_speed(blocks, RATE_HZ, pulses_per_turn, start_s=100)

    assert speed.interpolate_rpm(100 + PROBE_TIMES_S) == pytest.approx(EXPECTED_RPM, rel=0.005)
    assert speed.compute_mean_rpm(102, 104) == pytest.approx(1380, rel=0.0005)


@pytest.mark.parametrize("seed", range(5))
def test_missed_and_doubled_pulses_are_corrected(seed):
    rng = np.random.default_rng(seed)
    turn_indices = TURNS.astype(int)
    is_missed, is_doubled = (rng.random((2, turn_indices[-1] + 1)) < 0.07)[:, turn_indices]
    extra_phase = rng.uniform(0.05, 0.8, turn_indices[-1] + 1)[turn_indices]
    pulses = (TURNS % 1 < 0.02) & ~is_missed | (np.abs(TURNS % 1 - extra_phase) < 0.01) & is_doubled

    assert estimate_rpm(pulses) == pytest.approx(EXPECTED_RPM, rel=0.01)


def test_contact_bounce_counts_once():
    pulses = (TURNS % 1 < 0.02) | (np.abs(TURNS % 1 - 0.06) < 0.01)

    assert estimate_tachometer_speed([pulses + make_noise()], RATE_HZ).compute_mean_rpm(2, 4) == pytest.approx(
        1380, rel=0.001
    )


@pytest.mark.parametrize("height", [3, 18, -100])
@pytest.mark.parametrize("spike_count", [1, 3, 20])
@pytest.mark.parametrize("waveform", ["square", "inductive_pickup"])
def test_spikes_do_not_change_speed(waveform, spike_count, height):
    samples = WAVEFORMS[waveform](TURNS)
    samples[np.random.default_rng(spike_count).integers(2 * RATE_HZ, 8 * RATE_HZ, spike_count)] = height

    assert estimate_rpm(samples) == pytest.approx(EXPECTED_RPM, rel=0.02)


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(PULSES + 1500 * make_noise(1) * (np.abs(TIMES_S - 3) < 1), id="noise_burst"),
        pytest.param(PULSES + 20 * (TIMES_S > 3), id="offset_step"),
        pytest.param(PULSES * np.where(TIMES_S < 3, 30, 1), id="gain_drop"),
    ],
)
def test_disturbance_never_reads_as_standstill(samples):
    rpm = estimate_rpm(samples)

    assert not (rpm < 1000).any()
    assert rpm[PROBE_TIMES_S > 5] == pytest.approx(EXPECTED_RPM[PROBE_TIMES_S > 5], rel=0.01)


def test_slow_shaft_is_tracked_after_a_spike():
    times_s = np.arange(120_000) / 1000
    samples = (times_s / 3 % 1 < 0.01) + 0.01 * np.random.default_rng(0).standard_normal(len(times_s))
    samples[40_500] = 50

    assert estimate_tachometer_speed([samples], 1000).compute_mean_rpm(60, 110) == pytest.approx(20, rel=0.001)


@pytest.mark.parametrize("hum_level", [0, 0.02], ids=["quiet", "faint_hum"])
def test_standstill_reads_zero(hum_level):
    samples = PULSES * (np.abs(TIMES_S - 5) > 2) + make_noise() / 2 + hum_level * make_hum(50)

    speed = estimate_tachometer_speed([samples], RATE_HZ)

    rpm = [speed.compute_mean_rpm(*span) for span in [(1, 2), (4, 6), (8, 9)]]
    assert rpm == pytest.approx([1290, 0, 1710], rel=0.001)


@pytest.mark.parametrize("mains_hz", [49.9, 50, 60.05])
@pytest.mark.parametrize(
    "amplitudes", [(1,), (1, 0, 0.3, 0, 0.2), (0.3, 1), (0.2, 0, 1)], ids=["sine", "odd_harmonics", "second", "third"]
)
@pytest.mark.parametrize("level", [0.15, 1])
def test_mains_hum_gives_no_speed(mains_hz, amplitudes, level):
    assert np.isnan(estimate_rpm(level * make_hum(mains_hz, amplitudes))).all()


@pytest.mark.parametrize("noise_level", [0.1, 0.3, 0.35, 0.4, 0.7, 1.5])
def test_noisy_mains_hum_gives_no_speed(noise_level):
    assert np.isnan(estimate_rpm(make_hum(50.02) + 100 * noise_level * make_noise(1))).all()


@pytest.mark.parametrize("unplugged_s", [4, 4.7, 5.5])
def test_hum_after_unplugging_gives_no_speed(unplugged_s):
    rpm = estimate_rpm(np.where(unplugged_s > TIMES_S, PULSES, 0.5 * make_hum(50)))

    assert rpm[0] == pytest.approx(EXPECTED_RPM[0], rel=0.01)
    assert np.isnan(rpm[unplugged_s + 0.1 < PROBE_TIMES_S]).all()


@pytest.mark.parametrize("waveform", ["square", "narrow_inverted", "ac_coupled"])
@pytest.mark.parametrize(("rpm", "pulses_per_turn"), [(3000, 1), (1500, 2), (3600, 1)])
def test_pulses_at_mains_frequency_give_speed(waveform, rpm, pulses_per_turn):
    samples = WAVEFORMS[waveform](rpm / 60 * pulses_per_turn * TIMES_S)

    assert estimate_rpm(samples, pulses_per_turn) == pytest.approx(rpm, rel=0.005)


@pytest.mark.parametrize(
    "samples",
    [make_noise(), np.zeros(999), np.empty(0), np.cumsum(make_noise())],
    ids=["noise", "zeros", "empty", "drift"],
)
def test_channel_without_pulses_gives_no_speed(samples):
    assert estimate_tachometer_speed([samples], RATE_HZ).compute_mean_rpm(0, 10) is None


def test_pulses_per_turn_must_be_positive():
    with pytest.raises(InputError, match="above 0"):
        estimate_tachometer_speed([make_noise()], RATE_HZ, 0)
