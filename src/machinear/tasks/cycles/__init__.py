"""Supervising the repeating cycle of a machine, learned without labels."""
