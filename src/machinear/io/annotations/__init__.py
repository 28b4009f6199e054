"""Timed labels: the files of labelling tools, and proposals."""
