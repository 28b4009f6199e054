"""Recordings, tables and label files."""
