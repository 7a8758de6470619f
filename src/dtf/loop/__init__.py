"""What the torch and JAX training loops share. Never loads torch."""
