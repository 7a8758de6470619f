"""Iterable data sets, and resuming them exactly.

`source.py` keeps the ranks in step, `epoch.py` collates one epoch's batches, and `reader.py` reads the samples and
keeps the position that a checkpoint stores. On a resume, `resume.py` chooses where to read from.

A `dtf.Stream` (`shards.py`) is read in parts instead. `sharded.py` keeps the ranks in step, `draws.py` decides which
shards each rank needs, and `lanes.py` reads and resumes them. `exchange.py` sends samples to ranks that lack some.
"""
