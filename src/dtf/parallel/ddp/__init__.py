"""Data parallelism: gradient buckets, their reduction, and keeping the ranks' buffers and weights equal."""
