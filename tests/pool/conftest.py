import pytest

from tests.lab.browser import chromium, tab
from tests.lab.pool import PATIENT, SOURCE, server


@pytest.fixture(scope="module")
def shared_server(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", SOURCE)
        with server(*getattr(request.module, "SERVER_FLAGS", PATIENT)) as made:
            yield made


@pytest.fixture
def room(shared_server):
    return shared_server.room()


@pytest.fixture(scope="module")
def browser():
    with chromium() as made:
        yield made


@pytest.fixture
def page(browser):
    with tab(browser) as made:
        yield made
