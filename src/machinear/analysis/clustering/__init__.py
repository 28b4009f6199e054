"""Unsupervised clustering of sounds: the `discover` command."""
