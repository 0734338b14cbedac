import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """Plotting takes longer than a whole run of the stub model."""
    monkeypatch.setattr("mmsan.engine.report.plot_curves", lambda *_: None)
