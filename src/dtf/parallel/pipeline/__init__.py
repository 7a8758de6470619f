"""Pipeline parallelism: where to cut, the order of work, running a part of a model, and the links between parts."""
