"""Synthetic sound for tests."""

import subprocess
from functools import cache

import numpy as np

from machinear.core import Audio, Segment
from machinear.dsp.spectra import compute_bin_edges, compute_power_spectrum, power_to_db, sum_bands
from machinear.io.recordings import encode
from machinear.simulate.motor import motor

RATE_HZ = 16_000
FAULTS = ("healthy", "bearing", "broken-tooth")


def make_tone(hz, seconds=1.0, rate_hz=RATE_HZ, level=0.2):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate_hz)) / rate_hz)).astype(np.float32)


def make_noise(seconds=1.0, rate_hz=RATE_HZ, level=0.05, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * rate_hz)).astype(np.float32)


@cache
def make_motor_sound(fault="healthy", seconds=10.0, seed=0, rate_hz=RATE_HZ):
    return motor(fault, seconds, rate_hz=rate_hz, seed=seed).samples


def save_recording(path, samples, rate_hz=RATE_HZ):
    path.parent.mkdir(parents=True, exist_ok=True)
    encode(path, Audio(samples, rate_hz), path.suffix[1:].lower())
    return path


def write_class_directories(root, clips=8, rate_hz=RATE_HZ):
    for seed, fault in enumerate(FAULTS):
        for index, clip in enumerate(make_motor_sound(fault, clips, seed, rate_hz).reshape(clips, -1)):
            save_recording(root / fault / f"{index}.wav", clip, rate_hz)
    return root


def convert_with_ffmpeg(ffmpeg, source, target, options=""):
    subprocess.run([ffmpeg, "-v", "error", "-y", "-i", source, *options.split(), target], check=True)
    return target


def make_beeps(seconds, seed):
    """Return noise with a low or a high beep in each second, and the beeps. The answers in `released` depend on it."""
    samples = np.random.RandomState(seed).normal(0, 0.01, seconds * 4000)
    events = [Segment(index + 0.25, index + 0.75, ("low", "high")[index % 2]) for index in range(seconds)]
    for event in events:
        samples[event.samples(4000)] += make_tone(
            {"low": 400, "high": 1300}[event.label], 0.5, 4000, 0.05 + 0.1 * (seed % 2)
        )
    return Audio(samples, 4000), events


def apply_filter(samples, gain_of_hz, rate_hz=RATE_HZ):
    response = gain_of_hz(np.fft.rfftfreq(len(samples), 1 / rate_hz))
    return np.fft.irfft(np.fft.rfft(samples) * response, len(samples)).astype(np.float32)


def get_label_fraction(label, rows):
    return np.mean([row["label"] == label for row in rows])


def compute_band_levels(samples, rate_hz, edges_hz):
    """Return the level in dB of each band between `edges_hz`, ``(..., bands)``."""
    power = compute_power_spectrum(samples)
    return power_to_db(sum_bands(power, compute_bin_edges(edges_hz, rate_hz / samples.shape[-1], power.shape[-1])))
