from tests.pool.conftest import browser, page, room, shared_server  # noqa: F401
