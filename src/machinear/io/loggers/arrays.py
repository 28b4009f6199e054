"""Parsing MATLAB, HDF5, NumPy and TDMS files, each with its usual library."""

import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from machinear.core import require_extra
from machinear.io.loggers.rates import Rate, parse_rate, simplify_name
from machinear.io.loggers.signals import LoggerContents, Signal
from machinear.io.tables.cells import parse_time_unit

_MAX_DEPTH = 8  # Levels of nesting; this also ends cycles of references.
_TIME_UNIT_NAME = re.compile(r"(wf x|x|t|dt|time) ?units?( string)?")
_VALUE_UNIT_NAME = re.compile(r"units?( string)?")


def read_numpy(path: str) -> LoggerContents:
    """Parse a ``.npy`` file, which is memory-mapped, or a ``.npz`` file. Pickled objects are never loaded."""
    contents = LoggerContents()
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        _add_nested(contents, "", loaded)
        return contents
    variables = {}
    with loaded:
        for name in loaded:
            try:
                variables[name] = loaded[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
    _add_nested(contents, "", variables)
    return contents


def read_matlab(path: str) -> LoggerContents:
    """Parse a MATLAB file of a version before 7.3."""
    from scipy.io import loadmat

    def load_contents(**options: Any) -> LoggerContents:
        contents = LoggerContents()
        variables = loadmat(path, appendmat=False, simplify_cells=True, **options)
        # Names with underscores are SciPy's, such as `__function_workspace__` for the bytes of MATLAB's objects.
        _add_nested(contents, "", {name: value for name, value in variables.items() if not name.startswith("__")})
        return contents

    contents = load_contents()
    # MATLAB stores logicals and whole doubles as integers, which look like PCM. `mat_dtype` restores their types. It
    # is limited to those variables, because it also casts complex arrays to real ones.
    integer_names = {signal.name for signal in contents.signals if signal.values.dtype.kind != "f"}
    if integer_names:
        variable_names = list({re.split("[/:]", name)[0] for name in integer_names})
        signals = {
            signal.name: signal for signal in load_contents(mat_dtype=True, variable_names=variable_names).signals
        }
        signals |= {signal.name: signal for signal in contents.signals if signal.name not in integer_names}
        contents.signals = [signals[signal.name] for signal in contents.signals if signal.name in signals]
    return contents


def _add_nested(contents: LoggerContents, name: str, value: Any, time_unit: str = "", depth: int = 0) -> None:
    """Add the arrays in structs, cells and record arrays, under names such as ``bearing/gs``."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        members = {key: value[key] for key in value.dtype.names}
    elif isinstance(value, dict):
        members = value
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        items = value if isinstance(value, list) else value.ravel()
        members = {_get_item_name(item) or str(number): item for number, item in enumerate(items, 1)}
    else:
        contents.add_variable(name, np.asanyarray(value), time_unit)
        return
    if depth < _MAX_DEPTH:
        time_unit = _find_text(members, _TIME_UNIT_NAME) or time_unit
        for key, member in members.items():
            _add_nested(contents, f"{name}/{key}".lstrip("/"), member, time_unit, depth + 1)


def _get_item_name(item: Any) -> str | None:
    name = item.get("Name", item.get("name")) if isinstance(item, dict) else None
    return name if isinstance(name, str) else None


def read_hdf5(path: str, resources: ExitStack) -> LoggerContents:
    """Parse an HDF5 or MATLAB 7.3 file, which stays open in `resources` while its signals are read."""
    require_extra("loggers", "h5py")
    import h5py

    contents = LoggerContents()
    file = resources.enter_context(h5py.File(path, "r"))

    def add_item(name: str, item: Any, time_unit: str, depth: int) -> None:
        attributes = {}
        for key in item.attrs:
            with suppress(OSError, TypeError):  # h5py cannot convert every type.
                attributes[key] = item.attrs[key]
        if depth > _MAX_DEPTH or attributes.keys() & {"MATLAB_sparse", "MATLAB_object_decode"}:
            return
        time_unit = _find_text(attributes, _TIME_UNIT_NAME) or time_unit
        rates = _parse_properties(name, attributes, time_unit)
        if isinstance(item, h5py.Group):
            contents.rates += rates
            for key in item:
                # Other kinds of link, like external and virtual datasets, would open other files.
                if not key.startswith("#") and isinstance(item.get(key, getlink=True), h5py.HardLink):
                    add_item(f"{name}/{key}".lstrip("/"), item[key], time_unit, depth + 1)
        elif not isinstance(item, h5py.Dataset) or item.external or item.is_virtual or not item.size:
            return
        elif h5py.check_ref_dtype(item.dtype):  # A MATLAB cell array.
            for number, reference in enumerate(np.ravel(item[()]), 1):
                if reference:
                    add_item(f"{name}/{number}", file[reference], time_unit, depth + 1)
        elif item.dtype.names and "MATLAB_class" not in attributes:
            _add_nested(contents, name, np.asarray(item[()]), time_unit)
        elif attributes.get("MATLAB_class") not in (b"char", b"logical"):
            unit = _find_text(attributes, _VALUE_UNIT_NAME)
            if item.size == 1 and unit:
                name = f"{name} {unit.replace('/', ' ')}"
            contents.add_variable(name, item, unit or time_unit, [rate for rate in rates if rate.is_certain])

    add_item("", file, "", 0)
    return contents


def read_tdms(path: str, resources: ExitStack) -> LoggerContents:
    """Parse a TDMS file, which stays open in `resources` while its signals are read."""
    require_extra("loggers", "nptdms")
    from nptdms import TdmsFile

    contents = LoggerContents()
    file = resources.enter_context(TdmsFile.open(path))
    contents.rates += _parse_properties("", file.properties)
    for group in file.groups():
        contents.rates += _parse_properties(group.name, group.properties)
        for channel in group.channels():
            name = f"{group.name}/{channel.name}"
            properties = dict(channel.properties)
            time_unit = _find_text(properties, _TIME_UNIT_NAME) or "s"
            unit_s = parse_time_unit(time_unit)
            if channel.dtype.kind not in "iuf" or unit_s is None:  # Text, or a spectrum over Hz.
                continue
            # For a waveform without timing, LabVIEW writes an increment of 1 s and a start in 1904.
            if properties.get("wf_increment") == unit_s == 1:
                del properties["wf_increment"]
            start = properties.get("wf_start_time")
            tags = {}
            if isinstance(start, np.datetime64) and start > np.datetime64("1971"):
                offset = np.timedelta64(round(properties.get("wf_start_offset", 0) * unit_s * 1e6), "us")
                tags["creation_time"] = f"{start + offset}Z"
            rates = [rate for rate in _parse_properties(name, properties, time_unit) if rate.is_certain]
            signal = Signal(name, channel, len(channel), rates=rates, tags=tags)
            contents.add_vector(signal, _find_text(properties, _VALUE_UNIT_NAME))
    return contents


def _find_text(properties: Mapping[str, Any], name_pattern: re.Pattern[str]) -> str:
    """Return the first string property whose simplified name matches, or an empty string."""
    for key, value in properties.items():
        if name_pattern.fullmatch(simplify_name(key)) and np.size(value) == 1:
            text = np.ravel(value)[0]
            if isinstance(text, str | bytes):
                return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return ""


def _parse_properties(owner: str, properties: Mapping[str, Any], time_unit: str = "") -> list[Rate]:
    """Return the rates among the properties of the group or channel `owner`."""
    rates = []
    for key, value in properties.items():
        numbers = np.ravel(value)
        if numbers.size == 1 and numbers.dtype.kind in "iuf":
            rates += parse_rate(f"{owner}/{key}".lstrip("/"), float(numbers[0]), time_unit)
    return rates
