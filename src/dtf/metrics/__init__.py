"""Metrics on disk and on the terminal. Never loads torch."""
