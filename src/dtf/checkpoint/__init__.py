"""Saving and resuming. Only the `torch` subpackage loads torch."""
