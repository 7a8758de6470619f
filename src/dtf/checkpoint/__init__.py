"""Torch state into and out of the store."""
