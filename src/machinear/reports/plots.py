"""The shared plot style, and the plots that several reports use."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from machinear.core import Audio
from machinear.dsp.spectra import compute_power_spectrum, power_to_db, split_frames

COLOURS = ("#1f6feb", "#e8710a", "#12926b", "#c2409a", "#7a5af8", "#b8960c", "#0aa2c0", "#d1343b", "#6b7280", "#7d5a3c")
GOOD = "#12926b"
WARN = "#d98e04"
BAD = "#d1343b"
MUTED = "#6b7280"

_LINEAR_FRACTION = 1 / 150  # The part of a frequency axis that is linear, which leaves two logarithmic decades.
_MIN_WIDE_INCHES = 5  # A narrower figure has room for only one frequency tick per decade.
_FRAME_SIZES = (32, 1024)  # The range of spectrogram frame lengths, in samples.
_MIN_FRAME_COUNT = 16  # Short sound gets shorter frames, to keep this time resolution.
_COLOUR_PERCENTILES = (5, 99.8)  # The colour scale ignores outliers beyond these.
_MAX_RANGE_DB = 90  # Keeps digital silence from compressing the colour scale.
_PIXELS_PER_TICK = 90  # Room for a time label.

_STYLE: Any = {
    "axes.edgecolor": "#c9ced6",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": "#374151",
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#eceef2",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # Labels are users' text, so a dollar sign must not start math mode.
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}


@contextmanager
def create_figure(
    height: float = 3.0, rows: int = 1, columns: int = 1, width: float = 9.6, **options: Any
) -> Iterator[Any]:
    """Yield ``(figure, axes)`` in the shared style. Sizes are in inches, and `options` go to ``subplots``."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure, figure.subplots(rows, columns, **options)


def encode_webp(figure: Figure) -> bytes:
    """Render `figure` as a WebP image."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="webp", dpi=140, pil_kwargs={"quality": 88, "method": 1})
    return buffer.getvalue()


def get_colour(index: int) -> str:
    """Return the colour of series `index`; the palette repeats."""
    return COLOURS[index % len(COLOURS)]


def set_frequency_axis(axes: Axes, low_hz: float, high_hz: float) -> None:
    """Give the x axis a frequency scale that is linear at low frequencies and logarithmic above."""
    knee_hz = high_hz * _LINEAR_FRACTION
    axes.set_xscale("function", functions=(lambda hz: np.arcsinh(hz / knee_hz), lambda x: knee_hz * np.sinh(x)))
    is_wide = axes.get_figure().get_figwidth() > _MIN_WIDE_INCHES  # type: ignore[union-attr]
    candidates_hz = [mantissa * 10**exponent for exponent in range(6) for mantissa in ((1, 2, 5) if is_wide else (1,))]
    ticks_hz = [hz for hz in candidates_hz if knee_hz / 2 <= hz <= high_hz]
    axes.set_xticks(ticks_hz, [f"{hz / 1000:g}k" if hz >= 1000 else f"{hz:g}" for hz in ticks_hz])
    axes.set(xlim=(low_hz, high_hz), xlabel="Frequency (Hz)")


def draw_spectrogram(axes: Axes, audio: Audio, start_s: float = 0.0, columns: int = 1200) -> None:
    """Draw `audio` over seconds from `start_s` and kilohertz, with at most about `columns` frames."""
    samples = np.pad(audio.samples, (0, max(0, 2 * _FRAME_SIZES[0] - len(audio.samples))))
    frame_size = int(np.clip(2 ** int(np.log2(len(samples) / _MIN_FRAME_COUNT)), *_FRAME_SIZES))
    hop = max(frame_size // 4, len(samples) // columns)
    levels_db = power_to_db(compute_power_spectrum(split_frames(samples, frame_size, hop)))
    low_db, high_db = np.percentile(levels_db, _COLOUR_PERCENTILES)
    low_db = max(low_db, high_db - _MAX_RANGE_DB)
    extent = (start_s, start_s + len(samples) / audio.rate_hz, 0, audio.rate_hz / 2000)
    axes.imshow(levels_db.T, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=low_db, vmax=high_db)
    axes.set(xlabel="Time (s)", ylabel="kHz")
    axes.locator_params("x", nbins=max(4, int(axes.bbox.width / _PIXELS_PER_TICK)))
    axes.grid(False)
