"""Batch jobs on Slurm and PBS: their scripts, the schedulers' commands, and our records. Never loads torch."""
