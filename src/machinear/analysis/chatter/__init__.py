"""Chatter detection in milling and turning."""

from machinear.analysis.chatter.stream import ChatterStream

__all__ = ["ChatterStream"]
