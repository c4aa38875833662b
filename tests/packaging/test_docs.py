"""The code in the docstrings, the manual and the main example runs."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pynorm

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MODULES = [
    "pynorm",
    "pynorm.distributed",
    "pynorm.jax",
    "pynorm.mxnet",
    "pynorm.torch",
    "pynorm.torch.functional",
]


def run_examples(item, name):
    """How many examples there were."""
    test = doctest.DocTestParser().get_doctest(
        item.__doc__, {"np": np, "pynorm": pynorm}, name, None, 0
    )
    outcome = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert outcome.failed == 0, name
    return outcome.attempted


@pytest.mark.parametrize("module_name", MODULES)
def test_every_public_function_has_a_working_example(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        item = getattr(module, name)
        assert run_examples(item, name) > 0 or not inspect.isfunction(item), name


def python_blocks(page):
    """Each with the output that a text block right after it shows, if any."""
    block = r"(?<!<!-- not run -->\n)```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(block, page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_code_in_the_manual(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block, shown in python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_main_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "normalize.py"), run_name="__main__")
    assert "All results are within" in capsys.readouterr().out


def test_the_u_net_learns_alike_in_less_memory(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train_unet.py", "--side=16", "--steps=2"])
    runpy.run_path(str(ROOT / "examples" / "train_unet.py"), run_name="__main__")
    lines = re.findall(r"([\d.]+) MiB.* → ([\d.]+)", capsys.readouterr().out)
    peaks, losses = np.array(lines, float).T
    assert peaks[2] < min(peaks[:2])
    assert losses[2] == losses[1] == pytest.approx(losses[0], abs=1e-3)
