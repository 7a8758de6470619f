"""A run's record, `run.jsonl`: what it was started with, and how each start ended. It holds no secrets."""
