"""What this machine has: devices, cores and network. Never loads torch."""
