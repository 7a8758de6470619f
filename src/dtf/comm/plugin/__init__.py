"""`dtf launch` puts this folder on each rank's PYTHONPATH, and torch loads the entry point in it on import."""
