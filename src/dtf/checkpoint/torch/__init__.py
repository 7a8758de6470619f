"""Torch's models and optimizers into and out of checkpoints."""
