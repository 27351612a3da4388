from itertools import islice

import pytest

from qfast.conformance.products import trial


@pytest.fixture
def few_calls(monkeypatch, request):
    """For a test that is not about what the calls can catch."""
    whole = trial.suite
    if not request.config.getoption("--all-formats"):
        monkeypatch.setattr(trial, "suite", lambda *given: islice(whole(*given), 2))
