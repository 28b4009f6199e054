"""Selecting one signal of a logger file, and serving it to `Reader`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np

from machinear.core import MIN_RATE_HZ, Array, InputError, Remedy, convert_to_float32
from machinear.io.acquisition import Acquisition
from machinear.io.channels import MAX_CHANNELS, Channel, resolve_channel_index
from machinear.io.files import FileVersion, check_text_size, get_file_version, read_text_head
from machinear.io.loggers import get_suffix, is_text_file, lvm
from machinear.io.loggers.arrays import read_hdf5, read_matlab, read_numpy, read_tdms
from machinear.io.loggers.rates import RATE_TOLERANCE, TIME_OF_DAY, resolve_rate
from machinear.io.loggers.signals import MIN_SIGNAL_LENGTH, LoggerContents, Signal
from machinear.io.loggers.text import find_signal_layout, read_columns
from machinear.io.recordings.base import BLOCK_FRAMES, Decoder

_FORMATS = {".mat": "mat", ".h5": "hdf5", ".hdf5": "hdf5", ".npy": "npy", ".npz": "npy", ".tdms": "tdms"}
_MAX_ADC_SPAN = 1 << 18  # 32-bit integers within this range are a converter's counts, not nearly silent PCM.
_MIN_LENGTH_RATIO = 0.01  # Beside a recording, a much shorter vector is a spectrum or a list of settings.
_PROBE_LINES = 256  # Lines that are parsed to decide whether a text file is a recording.


class LoggerDecoder(Decoder):
    """The signal that `channel` names, or without it the only one that may be sound."""

    channel_count = 1

    def __init__(self, path: str, channel: Channel, settings: Acquisition) -> None:
        self._path = path
        self.format = _FORMATS.get(get_suffix(path), "text")
        with ExitStack() as resources, _translate_errors(path):
            contents = _read_contents(path, resources)
            self.channel_names = [signal.name or "1" for signal in contents.signals]
            self._signal = self._select_signal(contents, channel, settings)
            self.rate_hz = resolve_rate(path, *contents.find_rates(self._signal), settings.rate_hz)
            first_block = self._signal.read(0, BLOCK_FRAMES)
            self._resources = resources.pop_all()
        self._tags = contents.tags | dict(self._signal.tags)
        self.channel_name = self._signal.name
        self.header_frame_count = self._signal.length
        dtype = first_block.dtype
        is_wide_pcm = dtype.kind == "i" and dtype.itemsize == 4 and np.ptp(first_block.astype(float)) > _MAX_ADC_SPAN
        self._is_pcm = is_wide_pcm or (dtype.kind in "iu" and dtype.itemsize < 4)
        self.codec = f"pcm_{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}le" if self._is_pcm else "float"

    def _select_signal(self, contents: LoggerContents, channel: Channel, settings: Acquisition) -> Signal:
        path = self._path
        signals = contents.signals
        if not signals:
            for axis in contents.time_axes:
                if axis.name == TIME_OF_DAY and axis.rates:
                    resolve_rate(path, [], axis.rates, None)  # Rejects a slow log with its rate.
            hint = " MATLAB tables and timetables must be saved as arrays." if self.format == "mat" else ""
            raise InputError(
                f"{path} is not a recording: it holds no signal of {MIN_SIGNAL_LENGTH} numbers or more.{hint}"
            )
        if channel is not None or not 1 < len(signals) <= MAX_CHANNELS:
            return signals[resolve_channel_index(channel, len(signals), path, self.channel_names) or 0]
        tacho_index = resolve_channel_index(settings.tacho, len(signals), path, self.channel_names)
        candidates = [signal for index, signal in enumerate(signals) if index != tacho_index]
        candidates = [signal for signal in candidates if signal.may_be_sound] or candidates
        min_length = _MIN_LENGTH_RATIO * max(signal.length for signal in candidates)
        candidates = [signal for signal in candidates if signal.length > min_length]
        if len(candidates) == 1:
            return candidates[0]
        remedies = [Remedy("Choose one with {option}.", "--channel")]
        declared, measured = contents.find_rates(candidates[0])
        if settings.rate_hz is None and not any(rate.is_certain for rate in declared + measured):
            remedies.append(Remedy("Give its sample rate with {option}.", "--rate"))
        kind = "signals in columns" if candidates[0].name.isdecimal() else "signals"
        raise InputError(f"{path} holds several {kind}: {', '.join(signal.name for signal in candidates)}.", *remedies)

    def iter_frames(self, start: int, stop: int | None) -> Iterator[Array]:
        stop = self._signal.length if stop is None else min(stop, self._signal.length)
        for offset in range(start, stop, BLOCK_FRAMES):
            with _translate_errors(self._path), np.errstate(over="ignore"):
                values = self._signal.read(offset, min(stop, offset + BLOCK_FRAMES))
                block = convert_to_float32(values) if self._is_pcm else values.astype(np.float32)
            yield block[:, None]

    def read_tags(self) -> dict[str, str]:
        return self._tags

    def close(self) -> None:
        self._resources.close()


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library raises its own exceptions for a damaged file.
        raise InputError(f"{path} is damaged or is not a recording: {str(error).rstrip('.')}.") from None


def _read_contents(path: str, resources: ExitStack) -> LoggerContents:
    suffix = get_suffix(path)
    if suffix == ".tdms":
        return read_tdms(path, resources)
    if suffix in (".h5", ".hdf5") or (suffix == ".mat" and _is_hdf5(path)):
        return read_hdf5(path, resources)
    return read_numpy(path) if suffix == ".npy" else _load_whole_file(path, get_file_version(path))


def _is_hdf5(path: str) -> bool:
    """Return whether a MATLAB file is HDF5, as it is from version 7.3, after a text header of 512 bytes."""
    with open(path, "rb") as file:
        return b"\x89HDF" in file.read(520)


def _is_lvm(path: str) -> bool:
    return read_text_head(path).startswith(lvm.SIGNATURE)


@lru_cache(2)
def _load_whole_file(path: str, _version: FileVersion) -> LoggerContents:
    """Parse a format that cannot be read in parts. The cache serves the tasks that each read one part of the file."""
    if not is_text_file(path):
        return read_matlab(path) if get_suffix(path) == ".mat" else read_numpy(path)
    check_text_size(path)
    return lvm.read_lvm(path) if _is_lvm(path) else read_columns(path)


@lru_cache(1 << 16)
def has_signal(path: str, rate_hz: int | None, requires_rate: bool, _version: FileVersion) -> bool:
    """Return whether a file is a recording, as opposed to the tables, labels, settings and slow logs beside one.

    Args:
        path: A file for which `is_logger_file` is true.
        rate_hz: The user's sample rate.
        requires_rate: Also reject a file that is damaged, or that has no rate of its own or from `rate_hz`.
        _version: The cache key from `get_file_version`.
    """
    if not is_text_file(path) and not requires_rate:
        return True
    try:
        with ExitStack() as resources, _translate_errors(path):
            if not is_text_file(path):
                contents = _read_contents(path, resources)
            elif _is_lvm(path):
                contents = lvm.read_lvm(path, _PROBE_LINES)
            else:
                contents = read_columns(path, _PROBE_LINES) if find_signal_layout(path) else LoggerContents()
    except InputError:
        return not requires_rate
    if not contents.signals:
        return False
    declared, measured = contents.find_rates(contents.signals[0])
    certain_hz = [rate.hz for rate in declared + measured if rate.is_certain]
    if certain_hz:
        return max(certain_hz) >= MIN_RATE_HZ
    if sum(bool(axis.rates) for axis in contents.time_axes) > 1:  # The starts and the ends of labels.
        return False
    axis_rates_hz = [rate.hz for axis in contents.time_axes for rate in axis.rates]
    if rate_hz:
        return not axis_rates_hz or any(abs(hz / rate_hz - 1) < 5 * RATE_TOLERANCE for hz in axis_rates_hz)
    return not requires_rate and max(axis_rates_hz, default=MIN_RATE_HZ) >= MIN_RATE_HZ
