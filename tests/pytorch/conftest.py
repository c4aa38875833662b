import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture
def always_on_kernels(monkeypatch):
    """Compiled calls give the kernels' operator, even those that would be traced."""
    monkeypatch.setattr("pynorm.torch._routes._cost.why_traced", lambda *_: None)
