"""Small messages between dtf's processes. Never loads torch."""
