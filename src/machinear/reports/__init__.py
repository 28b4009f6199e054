"""Helpers for plots and self-contained HTML pages. Each task and analysis builds its report with them."""
