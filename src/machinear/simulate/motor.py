"""A simulated geared induction motor, healthy or with one fault."""

import numpy as np

from machinear.core import Array, Audio, InputError

FAULTS = ("healthy", "unbalance", "bearing", "broken-tooth")
GEAR_TEETH = 23
OUTER_RACE_ORDER = 3.585  # That of a 6205 bearing.
_MAINS_HZ = 50
# Amplitude by shaft order: unbalance, misalignment, fan blades and three gear-mesh harmonics.
_ORDER_AMPLITUDES = {1: 0.004, 2: 0.003, 7: 0.004, GEAR_TEETH: 0.01, 2 * GEAR_TEETH: 0.004, 3 * GEAR_TEETH: 0.002}


def motor(
    fault: str = "healthy",
    duration_s: float = 10.0,
    *,
    rate_hz: int = 48_000,
    rpm: float = 1480.0,
    severity: float = 1.0,
    seed: int = 0,
) -> Audio:
    """Return the sound of the motor.

    Args:
        fault: ``healthy``; ``unbalance``, amplitude modulation once per revolution; ``bearing``, impacts that ring
            near 3.3 kHz `OUTER_RACE_ORDER` times per revolution; or ``broken-tooth``, one impact per revolution that
            rings near 1.5 kHz.
        duration_s: The length of the sound.
        rate_hz: The sample rate.
        rpm: The mean shaft speed.
        severity: Scales the fault. At 1 it is just clearly audible.
        seed: Seeds the noise and the speed drift. The machine itself is the same for every seed.
    """
    if fault not in FAULTS:
        raise InputError(f"fault must be one of {', '.join(FAULTS)}, got {fault!r}.")
    random = np.random.default_rng(seed)
    sample_count = max(2, round(duration_s * rate_hz))
    times_s = np.arange(sample_count) / rate_hz
    knots_s = np.arange(duration_s + 2)
    drift = np.interp(times_s, knots_s, random.normal(0, 0.0015, len(knots_s)))
    revolutions = np.cumsum(1 + drift) * rpm / 60 / rate_hz + random.random()
    hz = np.fft.rfftfreq(sample_count, 1 / rate_hz)

    def synthesize_impacts(order: float, resonance_hz: float) -> Array:
        impulses = np.diff(np.floor(order * revolutions), prepend=np.floor(order * revolutions[0]))
        impulses[impulses > 0] *= random.uniform(0.7, 1.3, int(np.sum(impulses > 0)))
        return _filter_to_unit_rms(impulses, 1j * hz / (resonance_hz**2 - hz**2 + 1j * hz * resonance_hz / 9))

    airflow_response = (1 + hz / 600) ** -0.9 * (1 + np.exp(-(((hz - 2200) / 500) ** 2)))
    samples = 0.02 * _filter_to_unit_rms(random.standard_normal(sample_count), airflow_response)
    samples += 0.008 * _synthesize_sine(2 * _MAINS_HZ * times_s)
    for order, amplitude in _ORDER_AMPLITUDES.items():
        if order * rpm / 60 < rate_hz / 2:
            samples += amplitude * _synthesize_sine(order * revolutions)
    if fault == "unbalance":
        first_order = _synthesize_sine(revolutions)
        samples = samples * (1 + 0.2 * severity * first_order) + 0.006 * severity * first_order
    elif fault == "bearing":
        samples += 0.005 * severity * synthesize_impacts(OUTER_RACE_ORDER, min(3300, 0.4 * rate_hz))
    elif fault == "broken-tooth":
        samples += 0.005 * severity * synthesize_impacts(1, min(1500, 0.2 * rate_hz))
    return Audio(samples, rate_hz)


def _synthesize_sine(cycles: Array) -> Array:
    return np.sin((2 * np.pi * (cycles % 1)).astype(np.float32))


def _filter_to_unit_rms(samples: Array, response: Array) -> Array:
    filtered = np.fft.irfft(np.fft.rfft(samples) * response, len(samples))
    return filtered / (filtered.std() + 1e-20)
