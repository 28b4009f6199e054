"""The weekly report: what each machine did, how much of it was monitored, and what to look at first."""

from machinear.monitor.weekly.page import build_report

__all__ = ["build_report"]
