"""Restoring a checkpoint into a script that may have changed since it was saved."""
