"""DistributedModel and what keeps its replicas equal."""
