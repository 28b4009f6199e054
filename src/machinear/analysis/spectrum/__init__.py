"""Spectrum analysis of an unknown machine: speed, line families and calibrated levels."""
