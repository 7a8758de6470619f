"""Which samples and seeds a step and a rank get. Never loads torch."""
