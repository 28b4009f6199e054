"""Flagging sound that is unlike normal."""
