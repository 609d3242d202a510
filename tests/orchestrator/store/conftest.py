import pytest


@pytest.fixture(autouse=True)
def _search_figures_are_not_rendered(monkeypatch):
    """They are still built from the stored trials. Rendering is slow, and no test here looks."""
    monkeypatch.setattr("orchestrator.report.plots.rendered", lambda *_: b"")
