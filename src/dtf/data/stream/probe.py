"""Reads the first samples of a `datasets` stream in a forked process, where its functions cannot change the script."""

import signal
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from dtf.comm import generators
from dtf.comm.batches import fingerprint
from dtf.comm.fields import unsendable_type
from dtf.data.stream.epoch import hide_worker_from_datasets
from dtf.data.stream.introspection import FunctionState, has_open_file, has_own_generator, shuffle_draws
from dtf.data.stream.shards import Corpus
from dtf.data.workers import call_in_worker

_SAMPLES = 8
_TIMEOUT_S = 120


class Findings(NamedTuple):
    """What the first samples show."""

    #: Of those samples and of the seeds of `shuffle`.
    checksum: int | None = None
    unsendable_type: str | None = None
    #: Whether a sample may depend on the samples that were read before it.
    keeps_state: bool = False
    #: Whether that shows in the objects that its functions reach. Otherwise the samples may only be random.
    changes_objects: bool = False
    #: Why they could not be read, as when a `map` uses the GPU, which a forked process cannot.
    error: str | None = None


def probe(corpus: Corpus) -> Findings:
    """Look at the shards that dtf has made of a `datasets` stream."""
    if has_open_file(corpus.hf_dataset):  # A forked process shares the position in a file with its parent.
        return Findings(keeps_state=True, changes_objects=True)
    try:
        findings: Findings = call_in_worker(partial(_read_twice, corpus), start_method="fork")
    except Exception as error:  # If the stream itself is at fault, the run's own reading raises this again.
        return Findings(error=(str(error).strip() or repr(error)).splitlines()[-1])
    return findings


def _read_twice(corpus: Corpus) -> Findings:
    """The first reading fills any caches. If the second changes anything, or gives other samples, that is state."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIMEOUT_S)  # Some libraries deadlock after a fork, where no handler in Python would run.
    hide_worker_from_datasets({})

    def read(count: int) -> list[Any]:
        generators.seed(0)
        return list(islice(chain.from_iterable(map(corpus.make_unshuffled, range(corpus.shards))), count))

    samples = read(_SAMPLES)
    checksum, state = fingerprint(samples), FunctionState(corpus.hf_dataset)
    read(1)  # Ending at another sample shows a function that remembers only its last one.
    has_other_samples = False
    if not ((has_changed := state.has_changed()) or has_own_generator(corpus.hf_dataset)):
        has_other_samples, has_changed = fingerprint(read(_SAMPLES)) != checksum, state.has_changed()
    checksum = fingerprint([checksum, shuffle_draws(corpus.make(0))])
    return Findings(checksum, unsendable_type(samples), has_changed or has_other_samples, has_changed)
