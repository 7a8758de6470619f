"""The checkpoint format. Never loads torch."""
