"""Pipeline parallelism: where to cut a model, the schedules, running one stage, and transfers between stages."""
