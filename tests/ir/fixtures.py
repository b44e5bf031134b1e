"""Fixtures for tests that register things."""

import pytest

from opir.dispatch import plugins
from opir.ir import formats, registry
from opir.lowering import extra
from tests.helpers import unique


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin whose module has an `op` to register on, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_ADAPTERS", {})
    monkeypatch.setattr(plugins, "_UNFINISHED", {})

    def install(op, body, target=""):
        name = unique("plugin")
        head = f"from opir.ir import registry\nop = registry.get({op.name!r})\n"
        head += "def add(name=__name__): op.register_impl(name)(lambda x, factor=2.0: x + 7)\n"
        (tmp_path / f"{name}.py").write_text(head + body)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[opir.providers]\n{name} = {name}{target}\n")
        monkeypatch.syspath_prepend(tmp_path)  # this drops the importers' caches
        plugins._entry_points.cache_clear()
        return name

    yield install
    plugins._entry_points.cache_clear()


@pytest.fixture(autouse=True)
def forget_new_passes(monkeypatch):
    monkeypatch.setattr(extra, "_REGISTERED", [])


_PUT_ASIDE = {}
"""The ops and the formats of each test module. A worker can come back to a module, and a name is declared only once."""


@pytest.fixture(scope="module", autouse=True)
def forget_new_ops(request):
    """Keeps a module's odd ops out of later tests that go over all ops."""
    before, known = set(registry.all_ops()), formats.names()
    own_ops, own_formats = _PUT_ASIDE.get(request.path, ({}, {}))
    registry._BY_NAME.update(own_ops)
    formats._PACKED.update(own_formats)
    yield
    new = [op.name for op in registry.all_ops() if not before.issuperset(op._members)]
    own_formats = {name: formats._PACKED.pop(name) for name in set(formats.names()) - set(known)}
    _PUT_ASIDE[request.path] = {name: registry._BY_NAME.pop(name) for name in new}, own_formats
