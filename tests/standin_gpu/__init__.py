"""A stand-in for a GPU, on which torch's CUDA build runs without one. CONTRIBUTING.md says what it can show."""
