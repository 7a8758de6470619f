"""Hyperparameter sweeps: which trials to run, where they run, and how they rank. Never loads torch."""
