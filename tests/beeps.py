"""Simulated tone events with known labels, for segmenter tests."""

import numpy as np

from machinear import Audio, Segment

FAST_SETTINGS = {"steps": 80}
_PITCHES_HZ = {"low": 400, "high": 900}


def make_beeps(duration_s, seed, count=12, rate_hz=4000):
    """Return `count` low and high tones of about `duration_s` in noise, and their segments."""
    rng = np.random.default_rng(seed)
    events = []
    end_s = 0.0
    for index in rng.permutation(count):
        start_s = end_s + duration_s * rng.uniform(0.4, 1)
        end_s = start_s + duration_s * rng.uniform(0.9, 1.1)
        events.append(Segment(start_s, end_s, ["low", "high"][index % 2]))
    samples = rng.normal(0, 0.01, round((end_s + duration_s / 2) * rate_hz))
    for event in events:
        part = samples[event.samples(rate_hz)]
        part += 0.05 * np.sin(2 * np.pi * _PITCHES_HZ[event.label] * np.arange(len(part)) / rate_hz)
    return Audio(samples, rate_hz), events
