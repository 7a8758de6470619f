import pytest


def long(*cases):
    """The rest of a matrix, for `make test-long`."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long) for case in cases]
