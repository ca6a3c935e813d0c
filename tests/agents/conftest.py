import pytest

from support.provider import Provider


@pytest.fixture
def provider(project):
    """The user's own provider. Agents find its address in PROVIDER, as if it were written in their code."""
    with Provider() as server:
        project.env["PROVIDER"] = server.url
        yield server
