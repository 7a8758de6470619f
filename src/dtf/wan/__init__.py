"""Training over the internet, for jobs whose ranks cannot all reach each other.

An *island* is a set of ranks that reach each other directly. In a *round*, each island that is a *member* uploads one
*blob* to the pool's server and downloads the others'. The oldest member is the *leader*, which writes the checkpoints.

Start at `coordinator.py`, which implements `dtf.comm.coordinator`. `protocol.py` and `transport.py` must not load
torch, as the pool's server and worker import them.
"""
