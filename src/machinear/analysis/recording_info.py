"""Measuring a recording's format, level and defects in one pass, for `machinear info`."""

from typing import Any

import numpy as np

from machinear.core import Array
from machinear.dsp.pieces import PieceSplitter
from machinear.dsp.quality import compute_coarse_spectrum, count_clipped_samples, estimate_bandwidth_hz, is_dead
from machinear.dsp.spectra import power_to_db
from machinear.io.channels import SELECTION_WINDOW_S
from machinear.io.clips import Clip
from machinear.io.recordings import Reader

_CELL_S = 0.1  # The resolution at which silence is measured.
_CELLS_PER_PIECE = 50  # The first second of each piece contributes to the spectrum.
_MIN_SPECTRUM_SAMPLES = 2048  # At a low sample rate, one second is too few.
_MAX_SILENT_FRACTION = 0.001  # More is reported as a fault.
_MAX_CLIPPED_FRACTION = 1e-5  # Likewise.
_MIN_RELATIVE_BANDWIDTH = 0.4  # Of the sample rate; an anti-alias filter passes more.


def describe_recording(reader: Reader, clip: Clip) -> dict[str, Any]:
    """Return the keys of ``info --json``. They describe the selected channel, and the initial level of each channel."""
    description: dict[str, Any] = {
        "path": clip.path,
        "format": reader.format,
        "codec": reader.codec,
        "rate_hz": reader.rate_hz,
        "channels": len(reader.channel_names) or reader.channel_count,
        **_measure_signal(reader, clip),
    }
    dead_channels = []
    if len(reader.channel_names) > 1:
        description |= {"channel": reader.channel, "channel_names": reader.channel_names}
    elif reader.channel_count > 1:
        frames = np.concatenate(list(reader.iter_frames(0, round(SELECTION_WINDOW_S * reader.rate_hz))))
        dead_channels = (1 + np.flatnonzero(is_dead(frames.T))).tolist()
        levels_db = power_to_db(np.nan_to_num(frames.var(axis=0, dtype=float)))
        description |= {"channel": reader.channel, "channel_levels_db": levels_db.round(1).tolist()}
    return description | {"faults": _list_faults(description, dead_channels)}


def _measure_signal(reader: Reader, clip: Clip) -> dict[str, Any]:
    cell_length = round(_CELL_S * reader.rate_hz)
    frame_count = silent_count = clipped_count = 0
    sample_sum = energy = peak = 0.0
    spectrum: Array = np.zeros(1)
    for samples in PieceSplitter(cell_length * _CELLS_PER_PIECE).split_blocks(clip.iter_blocks(reader)):
        frame_count += len(samples)
        sample_sum += float(samples.sum(dtype=float))
        energy += float(np.square(samples).sum(dtype=float))
        peak = max(peak, float(np.abs(samples).max()))
        clipped_count += count_clipped_samples(samples)
        cell_count = len(samples) // cell_length
        cells = samples[: cell_count * cell_length].reshape(cell_count, -1) if cell_count else samples[None]
        silent_count += round(len(samples) * float(is_dead(cells).mean()))
        spectrum = spectrum + compute_coarse_spectrum(samples[: max(_MIN_SPECTRUM_SAMPLES, reader.rate_hz)])
    mean = sample_sum / frame_count
    return {
        "frames": frame_count,
        "duration_s": round(frame_count / reader.rate_hz, 6),
        "bandwidth_hz": round(estimate_bandwidth_hz(spectrum, reader.rate_hz)) if silent_count < frame_count else 0,
        "level_db": round(float(power_to_db(energy / frame_count - mean**2)), 1),
        "peak_db": round(float(power_to_db(peak**2)), 1),
        "offset": round(mean, 5),
        "clipped": clipped_count / frame_count if peak <= 1 else 0.0,
        "silent": silent_count / frame_count,
    }


def _list_faults(description: dict[str, Any], dead_channels: list[int]) -> list[str]:
    if description["silent"] == 1:
        return ["It is silent throughout. Check the microphone and its cable."]
    faults = []
    if description["silent"] > _MAX_SILENT_FRACTION:
        faults.append(f"{description['silent']:.1%} of it is silent.")
    if description["clipped"] > _MAX_CLIPPED_FRACTION:
        faults.append(f"{description['clipped']:.3%} of its samples are clipped. Turn the gain down.")
    bandwidth_hz = description["bandwidth_hz"]
    if bandwidth_hz < _MIN_RELATIVE_BANDWIDTH * description["rate_hz"]:
        faults.append(f"It holds nothing above {bandwidth_hz / 1000:.1f} kHz: it was compressed or resampled.")
    if dead_channels:
        faults.append(f"It starts with no sound on channel {', '.join(map(str, dead_channels))}.")
    return faults
