"""DistributedModel, and data, sharded, tensor, pipeline and context parallelism."""
