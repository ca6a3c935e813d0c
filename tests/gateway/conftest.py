"""One `lightning-rl serve` for all the tests that need no settings of their own."""

import pytest

from support.command import Project, eventually
from support.gateway import Shared
from support.scripted import ScriptedEngine


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shared"))
    with ScriptedEngine() as engine, project.serve("--engine", engine.url, "--max-tokens", 500) as served:
        yield Shared(served.url, served.process, project, engine)
    project.close()


@pytest.fixture
def served(_shared):
    """The shared server, whose engine has forgotten the test before. A traceback in its log fails the test."""
    eventually(lambda: not _shared.engine.running)
    _shared.say("42")
    _shared.engine.requests.clear()
    _shared.engine.most_running = _shared.engine.cancelled = 0
    before = len(_shared.project.log("gateway"))
    yield _shared
    assert "Traceback" not in _shared.project.log("gateway")[before:]
