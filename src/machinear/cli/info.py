"""The `info` command."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from machinear.analysis.recording_info import describe_recording
from machinear.cli.options import Channel, Jobs, Json, add_acquisition_options
from machinear.cli.output import print_json, print_table, print_text
from machinear.core import InputError, feedback
from machinear.io.clips import resolve_clips
from machinear.io.parallel import map_clips
from machinear.runtime.archive import is_archive
from machinear.runtime.loading import load

_MAX_LISTED_VALUES = 30  # A longer list in a model's card is shown by its length.


@add_acquisition_options
def info(
    *files: Annotated[Path, Parameter(help="Recordings, folders, tables or models.", required=True)],
    as_json: Json = False,
    channel: Channel = None,
    jobs: Jobs = None,
) -> None:
    """Show a recording's facts and faults, or a model's card."""
    descriptions: list[dict[str, Any]] = []
    model_paths = list(filter(_is_model, files))
    for path in model_paths:
        try:
            descriptions.append({"path": str(path)} | load(path).card())
        except InputError as error:
            feedback.report_failure(error)
    clips = resolve_clips([path for path in files if path not in model_paths])
    descriptions += [description for _, description in map_clips(describe_recording, clips, channel=channel, jobs=jobs)]
    if not descriptions:
        raise InputError("No file could be read.")
    if as_json:
        print_json(descriptions)
        return
    for description in descriptions:
        print_text(description.pop("path"))
        if "kind" in description:
            print_table(None, [(key, _format_card_value(value)) for key, value in description.items()])
        else:
            print_table(None, _format_recording(description))


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".ear" or (is_archive(path) and path.suffix != ".npz")


def _format_card_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_card_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        is_short = len(value) <= _MAX_LISTED_VALUES
        return ", ".join(map(_format_card_value, value)) if is_short else f"({len(value)} values)"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_recording(description: dict[str, Any]) -> list[tuple[str, str]]:
    channels = str(description["channels"])
    if "channel_levels_db" in description:
        channels += f" (at {', '.join(f'{level_db:g}' for level_db in description['channel_levels_db'])} dB)"
    elif "channel_names" in description:
        channels += f" ({', '.join(description['channel_names'])})"
    lines = [
        ("format", f"{description['format']}, {description['codec']}"),
        ("rate", f"{description['rate_hz']} Hz"),
        ("channels", channels),
    ]
    if "channel" in description:
        lines.append(("selected", f"channel {description['channel']}"))
    total_minutes, seconds = divmod(description["duration_s"], 60)
    hours, minutes = divmod(int(total_minutes), 60)
    # Floating-point samples may be in any unit, such as g or Pa.
    reference = "re 1" if description["codec"].startswith(("float", "pcm_f")) else "full scale"
    return [
        *lines,
        ("length", f"{hours}:{minutes:02}:{seconds:06.3f} ({description['frames']:,} frames)"),
        ("bandwidth", f"{description['bandwidth_hz']} Hz"),
        ("level", f"{description['level_db']:g} dB, peak {description['peak_db']:g} dB ({reference})"),
        ("clipping", f"{description['clipped']:.2%}"),
        ("silence", f"{description['silent']:.1%}"),
        *(("fault", fault) for fault in description["faults"]),
    ]
