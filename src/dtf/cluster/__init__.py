"""Detects where this process runs: schedulers, launchers, hosts, devices and network. Never loads torch."""
