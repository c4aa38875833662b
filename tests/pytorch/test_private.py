"""PyTorch's private names stand in one module. Each is there, and calls stay right without it."""

import ast
import copy
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pynorm.torch
from pynorm.torch import _private
from pynorm.torch import functional as ours

from .layers import variant
from .support import PassOperators, randomized, value_and_gradients

SOURCE = Path(_private.__file__)
PATHS = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCE.read_text())))


def private_names_in(path):
    """Imports from PyTorch and attributes of it, or of its modules, with an underscore."""
    of_modules = {name for name in vars(nn.Module()) if name.startswith("_")}
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, (ast.Import, ast.Attribute)):
            names = [ast.unparse(node).removeprefix("import ")]
        for name in names:
            root, *rest = name.split(".")
            is_read = isinstance(node, ast.Attribute)
            is_private = any(re.match("_[^_]", each) for each in rest)
            if (root in ("torch", "nn", "F", "dist", "Tensor") and is_private) or (
                is_read and of_modules & {*rest}
            ):
                yield name


def test_no_other_module_names_one():
    found = {path.name: list(private_names_in(path)) for path in SOURCE.parent.rglob("*.py")}
    assert [path for path, names in found.items() if names] == [SOURCE.name]


@pytest.mark.parametrize("path", PATHS)
def test_this_release_has_it(path):
    assert _private._find(path) is not None


def test_modules_have_the_attributes_that_are_read():
    layer = nn.BatchNorm1d(2)
    assert {*_private.HOMES, *_private._HOOKS} <= vars(layer).keys()
    assert _private.pre_hooks(vars(layer)) is layer._forward_pre_hooks
    assert isinstance(layer, _private.BatchNorm)
    assert not isinstance(layer, _private.InstanceNorm)
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        _private.running_statistics(layer, torch.ones(2))


def test_a_marked_function_is_not_traced():
    @_private.constant_in_graphs
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    function = torch.compile(lambda x: x + is_traced(), backend="eager", fullgraph=True)
    assert function(torch.zeros(())) == 0


@pytest.fixture(params=PATHS)
def missing(request, monkeypatch):
    """Only we lose it. PyTorch itself could not do without."""
    module, _, names = request.param.partition(":")
    owner, reduce = importlib.import_module(module), functools.reduce

    def losing(function, parts, start):
        if start is owner and parts == names.split("."):
            raise AttributeError(names)
        return reduce(function, parts, start)

    with monkeypatch.context() as patch:
        patch.setattr(functools, "reduce", losing)
        importlib.reload(_private)
        assert _private._find(request.param) is None  # and that is remembered
    yield request.param
    importlib.reload(_private)


def ways(function, x):
    with forward_ad.dual_level():
        yield forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), x.detach().cos())))
    yield torch.func.vmap(function)(x[None])
    yield value_and_gradients(function, [x])
    yield torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    with PassOperators():
        yield value_and_gradients(lambda x: checkpoint(function, x, use_reentrant=False), [x])


def test_calls_stay_right_without_it(missing):
    x = torch.randn(3, 4, 6, requires_grad=True)
    theirs = randomized(nn.Sequential(nn.GroupNorm(2, 4), variant("Fresh", None)(6)))
    model = pynorm.torch.convert(copy.deepcopy(theirs))
    assert_close(list(ways(model, x)), list(ways(theirs, x)), rtol=1e-4, atol=1e-4)

    def block(x, f=ours):
        with torch.autocast("cpu", enabled=False):
            return F.layer_norm(f.rms_norm(x, [6]), [6]).relu()

    torch.compiler.reset()
    backend = pynorm.torch.Backend(force=True)
    if "inductor" not in missing:
        backend._compile = lambda module, *_: module
    assert_close(torch.compile(block, backend=backend)(x), block(x, F))
