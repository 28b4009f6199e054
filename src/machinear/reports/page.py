"""A self-contained HTML page of headings, text, tables, plots and audio."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from machinear import __version__
from machinear.core import Audio
from machinear.dsp.spectra import resample
from machinear.io.files import PathLike, write_atomically
from machinear.io.recordings import encode
from machinear.reports.plots import encode_webp

MAX_AUDIO_S = 10  # Audio is embedded in the page, so its length bounds the file size.
_PLAYABLE_RATES_HZ = (8000, 48000)  # The range that every browser plays.
_PLAYBACK_PEAK = 0.5  # Relative to full scale.
_MIN_PEAK = 1e-3  # Limits the gain, so that silence is not played as loud noise.
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("machinear.reports"), autoescape=True, trim_blocks=True)


@dataclass(frozen=True, slots=True)
class Exhibit:
    """A card with a title, a line of detail, and optional audio and plot."""

    title: str
    detail: str = ""
    audio: Audio | None = None
    figure: Figure | None = None


class Report:
    """Collects the sections of a page in order. All text is escaped."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title = title
        self.subtitle = subtitle
        self._parts: list[dict[str, Any]] = []

    def add_chapter(self, title: str, text: str) -> None:
        """Start one of several reports on the same page."""
        self._parts.append({"kind": "chapter", "title": title, "text": text})

    def add_heading(self, text: str, level: int = 2) -> None:
        self._parts.append({"kind": "heading", "text": text, "level": level})

    def add_text(self, text: str) -> None:
        self._parts.append({"kind": "text", "text": text})

    def add_callout(self, text: str, tone: str = "warn") -> None:
        """Add a highlighted box; `tone` is ``"good"``, ``"warn"`` or ``"bad"``."""
        self._parts.append({"kind": "callout", "text": text, "tone": tone})

    def add_figures(self, values: Mapping[str, object]) -> None:
        """Add a row of headline numbers, each under its name."""
        self._parts.append({"kind": "figures", "pairs": list(values.items())})

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._parts.append({"kind": "table", "header": header, "rows": list(rows)})

    def add_plot(self, figure: Figure, caption: str) -> None:
        self._parts.append({"kind": "plot", "image": _encode_image_url(figure), "caption": caption})

    def add_exhibits(self, exhibits: Iterable[Exhibit]) -> None:
        """Add a grid of cards. Audio is truncated to `MAX_AUDIO_S` and peak-normalized."""
        cards = [
            {
                "title": exhibit.title,
                "detail": exhibit.detail,
                "sound": exhibit.audio and _encode_audio_url(exhibit.audio),
                "image": exhibit.figure and _encode_image_url(exhibit.figure),
            }
            for exhibit in exhibits
        ]
        self._parts.append({"kind": "exhibits", "cards": cards})

    def render_html(self) -> str:
        template = _TEMPLATES.get_template("report.html")
        return template.render(title=self.title, subtitle=self.subtitle, parts=self._parts, version=__version__)

    def save(self, path: PathLike) -> None:
        """Write the page atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.render_html(), encoding="utf-8", errors="replace")


def _encode_image_url(figure: Figure) -> str:
    return "data:image/webp;base64," + base64.b64encode(encode_webp(figure)).decode()


def _encode_audio_url(audio: Audio) -> str | None:
    samples = audio.samples[: MAX_AUDIO_S * audio.rate_hz]
    if not len(samples):
        return None
    rate_hz = int(np.clip(audio.rate_hz, *_PLAYABLE_RATES_HZ))
    samples = resample(samples - samples.mean(), audio.rate_hz, rate_hz)
    gain = _PLAYBACK_PEAK / max(float(np.abs(samples).max()), _MIN_PEAK)
    buffer = io.BytesIO()
    encode(buffer, Audio(samples * gain, rate_hz), "flac")
    return "data:audio/flac;base64," + base64.b64encode(buffer.getvalue()).decode()
