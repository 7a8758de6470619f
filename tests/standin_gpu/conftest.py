import os

import pytest


def pytest_runtest_setup():
    if "STANDIN_GPU" not in os.environ:
        pytest.skip("needs the stand-in GPU: make test-standin")
