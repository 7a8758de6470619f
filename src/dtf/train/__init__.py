"""The training loop: Run and Step."""
