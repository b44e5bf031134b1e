import pytest

from opir.ir import registry


@pytest.fixture(autouse=True)
def adapters_stay_out(monkeypatch):
    """Other tests iterate over the providers of the built-in ops."""
    monkeypatch.setattr(registry, "load_plugins", lambda: None)
