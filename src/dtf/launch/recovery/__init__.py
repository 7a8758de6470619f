"""Detecting failures and hangs, and restarting quickly."""
