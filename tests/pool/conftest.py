import pytest

from tests.lab.pool import SOURCE, server


@pytest.fixture(scope="module")
def shared_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", SOURCE)
        with server("--worker-timeout", 6) as made:
            yield made


@pytest.fixture
def room(shared_server):
    return shared_server.room()
