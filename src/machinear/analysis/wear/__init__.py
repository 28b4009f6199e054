"""Tracking wear: each series of sounds against its own healthy baseline."""
