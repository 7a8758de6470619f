"""Where checkpoints are kept: on disk, in memory or in object storage."""
