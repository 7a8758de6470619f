"""What islands decide alike from a round: who takes which samples, and whose blob counts."""
