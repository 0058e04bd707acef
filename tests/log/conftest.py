import pytest

from tests.log.helpers import TOKEN, Server
from tn_lightning.log.remote.protocol import TOKEN_VARIABLE


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with Server(tmp_path / "served") as running:
        yield running
