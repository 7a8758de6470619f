"""The ways to start a supervisor on each host, one class for each.

To add one, subclass `RemoteBackend` in a new file and list the class in `dtf.launch.job.BACKENDS`.
"""
