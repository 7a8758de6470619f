"""What is here: schedulers, launchers, hosts, devices and network. Never loads torch."""
