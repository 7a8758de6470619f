"""Tensor parallelism: which layers to split, how they compute, and the proof that the model is still the same."""
