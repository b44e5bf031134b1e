import warnings

import pytest

from opir.runtime import backend


@pytest.fixture(autouse=True)
def no_silent_fallback():
    """A test of the fast loop must not pass on the stock one, or without its CUDA graph."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opir leaves this call|Running without CUDA graphs")
        warnings.filterwarnings("error", ".*past_key_values", FutureWarning)
        yield


@pytest.fixture
def no_inductor(monkeypatch, native):
    """Dynamo and the passes, for tests of when a step compiles."""
    monkeypatch.setattr(backend.Backend, "_compile", lambda self, graph, *_: graph.forward)
