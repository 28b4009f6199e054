"""A simulated machine with a gear pair, a fan and a rolling bearing that may have one damaged part."""

from collections.abc import Mapping

import numpy as np

from machinear.core import Array, Audio

ORDERS = {"inner": 5.4152, "outer": 3.5848, "ball": 4.7135, "cage": 0.3983}
"""The defect orders of a 6205 deep-groove ball bearing."""


def bearing_sound(
    fault: str = "none",
    *,
    rpm: float = 1800.0,
    orders: Mapping[str, float] = ORDERS,
    severity: float = 1.0,
    gears: float = 1.0,
    wander: float = 0.0005,
    run_up: float = 0.0,
    tumbling: bool = False,
    duration_s: float = 5.0,
    rate_hz: int = 16_000,
    seed: int = 0,
) -> Audio:
    """Return the sound of the machine.

    Args:
        fault: ``inner``, ``outer``, ``ball``, ``cage`` or ``none``.
        rpm: The mean shaft speed.
        orders: All four defect orders of the bearing.
        severity: The RMS of the fault's impacts divided by that of the background noise.
        gears: Scales the healthy machine's components that are synchronous with the shaft or the mains.
        wander: The amplitude of a slow speed fluctuation, as a fraction of the speed.
        run_up: The speed increase from start to end, as a fraction; negative for a run-down.
        tumbling: Whether a damaged ball strikes only in short bursts, and one race harder than the other.
        duration_s: The length of the sound.
        rate_hz: The sample rate.
        seed: Seeds the noise, the resonances, the slip and the numbers of teeth and blades.
    """
    random = np.random.default_rng(seed)
    times_s = np.arange(round(duration_s * rate_hz)) / rate_hz
    revolutions = rpm / 60 * (times_s + wander * np.sin(1.3 * times_s + random.uniform(0, 7)) / 1.3)
    revolutions += rpm / 60 * run_up / (2 + run_up) * times_s * (times_s / duration_s - 1)
    samples = random.standard_normal(len(times_s)) + gears * _synthesize_healthy_machine(revolutions, times_s, random)
    if fault != "none":
        # Slip changes the mean impact rate by up to 0.8%, and adds 0.5% of jitter to each interval.
        impact_count = int(1.1 * revolutions[-1] * orders[fault]) + 2
        intervals = (1 + 0.005 * random.standard_normal(impact_count)) / orders[fault]
        impact_angles = np.cumsum(intervals * random.uniform(0.992, 1.008))
        load_zone_order = {"inner": 1.0, "ball": orders["cage"]}.get(fault, 0.0)
        forces = (1.2 + np.cos(2 * np.pi * load_zone_order * impact_angles)) ** 2
        if tumbling:
            burst = np.arange(impact_count) // 40
            impact_angles += random.random(burst[-1] + 1)[burst]
            forces *= (random.random(burst[-1] + 1) < 0.5)[burst] * (1 + np.arange(impact_count) % 2 * 2)
        samples += severity * _synthesize_impacts(revolutions, impact_angles, forces, random)
    return Audio(0.01 * samples, rate_hz)


def _synthesize_healthy_machine(revolutions: Array, times_s: Array, random: np.random.Generator) -> Array:
    def draw_cosine(cycles: Array) -> Array:
        return np.cos((2 * np.pi * ((cycles + random.random()) % 1)).astype(np.float32))

    sample_count = len(revolutions)
    tooth_count = random.integers(17, 48)
    blade_count = random.integers(3, 8)
    max_order = sample_count / revolutions[-1] / 2.2
    tones = sum(2 / order * draw_cosine(order * revolutions) for order in (1, 2, 3, blade_count))
    mesh = sum(3 / k * draw_cosine(k * tooth_count * revolutions) for k in (1, 2, 3) if k * tooth_count < max_order)
    mesh = mesh * (1 + 0.4 * draw_cosine(revolutions))
    # Noise modulated at the blade-pass rate, noise modulated at twice the mains frequency, and one chipped tooth.
    fan = (1 + draw_cosine(blade_count * revolutions)) ** 2 / 3 * random.standard_normal(sample_count)
    buzz = (1 + draw_cosine(random.choice([100, 120]) * times_s)) ** 2 / 4 * random.standard_normal(sample_count)
    tick_angles = np.arange(0.5, revolutions[-1])
    ticks = _synthesize_impacts(revolutions, tick_angles, np.ones(len(tick_angles)), random)
    return tones + mesh + fan + buzz + 0.5 * ticks


def _synthesize_impacts(revolutions: Array, angles: Array, forces: Array, random: np.random.Generator) -> Array:
    """Return the unit-RMS response of one resonance to impacts at `angles`, in revolutions."""
    indices = np.searchsorted(revolutions, angles)
    impulses = np.bincount(indices, forces * random.uniform(0.7, 1.3, len(indices)), len(revolutions) + 1)[:-1]
    steps = np.arange(128)
    radians_per_sample = 2 * np.pi * random.uniform(0.12, 0.4)
    impulse_response = np.exp(-0.05 * radians_per_sample * steps) * np.sin(radians_per_sample * steps)
    response = np.convolve(impulses, impulse_response)[: len(revolutions)]
    return response / max(response.std(), 1e-12)
