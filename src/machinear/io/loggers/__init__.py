"""Data logger files as recordings: MATLAB, HDF5, NumPy, TDMS, LabVIEW measurement files and delimited text."""

import os
import re

ARRAY_SUFFIXES = frozenset([".mat", ".h5", ".hdf5", ".npy", ".npz", ".tdms"])
TEXT_SUFFIXES = frozenset([".csv", ".tsv", ".txt", ".dat", ".lvm", ".asc"])
_NUMERIC_TEXT = re.compile(rb"[-+.,;\deE\s]{256}")


def get_suffix(path: str) -> str:
    """Return the suffix of `path` in lower case, with its dot."""
    return os.path.splitext(path)[1].lower()


def is_text_file(path: str) -> bool:
    """Return whether the suffix is that of text. A file without one, such as ``2004.02.12``, must hold numbers."""
    suffix = get_suffix(path)
    if suffix.strip(".0123456789") or not os.path.isfile(path):
        return suffix in TEXT_SUFFIXES
    try:
        with open(path, "rb") as file:
            return bool(_NUMERIC_TEXT.fullmatch(file.read(256)))
    except OSError:
        return False


def is_logger_file(path: str) -> bool:
    """Return whether a file would be read as a logger file."""
    return get_suffix(path) in ARRAY_SUFFIXES or is_text_file(path)
