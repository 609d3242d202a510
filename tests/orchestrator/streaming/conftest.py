import pytest

from orchestrator.planning.loading import data_of
from orchestrator.streaming.site import Site
from tests.orchestrator.streaming.scenes import experiment_on


@pytest.fixture
def load(tmp_path):
    def load(source, test=True, **data):
        return data_of(experiment_on(source, **data), test, site=Site(tmp_path / "runs/run"))

    return load


@pytest.fixture
def sampled(monkeypatch):
    """A sample has 2,000 rows, a piece 1,400 and a chunk 500."""
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 2000)
    monkeypatch.setattr("orchestrator.streaming.tables.pieces.PIECE_CELLS", 5000)
    monkeypatch.setattr("orchestrator.streaming.tables.pieces.CHUNK_ROWS", 500)
