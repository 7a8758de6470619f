"""Starting ranks and watching them. Never loads torch.

`job.prepare` turns the user's flags into a `Job`. Its backend (`backends/`) starts a supervisor on each machine
(`agent/`), which does what torchrun's agent does. The supervisors find each other (`rendezvous/`) and start the ranks.
Machine 0's supervisor decides when to stop and restart them (`recovery/`). `batch/` submits to schedulers.
"""
