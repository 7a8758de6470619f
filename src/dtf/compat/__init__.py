"""Thin adapters for scripts that were written for other tools."""
