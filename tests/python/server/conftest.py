import logging

import pytest

from server.rig import running


@pytest.fixture(scope="session")
def shared_server():
    with running() as server:
        yield server


@pytest.fixture
def server(shared_server, caplog):
    caplog.set_level(logging.INFO, "sparse_kv")
    shared_server.engine.script, shared_server.engine.before_step = "", None
    shared_server.engine.steps.clear()
    return shared_server
