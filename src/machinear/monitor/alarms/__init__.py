"""Raising, clearing and documenting the alarms of a running monitor."""
