"""The always-on service."""
