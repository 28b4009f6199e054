"""Analyses that need no trained model."""
