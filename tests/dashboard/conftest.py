import pytest

from tests.lab.browser import chromium, tab
from tests.pool.conftest import room, shared_server  # noqa: F401


@pytest.fixture(scope="module")
def browser():
    with chromium() as made:
        yield made


@pytest.fixture
def page(browser):
    with tab(browser) as made:
        yield made
