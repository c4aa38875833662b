import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture
def never_steps_aside(monkeypatch):
    """Compiled calls give our operator, even those that would be left to the compiler."""
    monkeypatch.setattr("pynorm.torch._dispatch.stays_in_graph", lambda *_: True)
