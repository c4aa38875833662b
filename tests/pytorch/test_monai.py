"""MONAI's MetaTensor runs on the kernels, and keeps its metadata."""

import contextlib
import copy
import importlib.util
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pynorm.torch import convert, explain, recompute

from .layers import LOOK_ALIKES
from .support import CALLS, randomized
from .test_recompute import SHAPE, counting


class _Double(torch.Tensor):
    """Like the real one, it gives each result the metadata of the first argument that has any."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        results = super().__torch_function__(function, types, arguments, keywords)
        for each in results if isinstance(results, tuple) else [results]:
            if isinstance(each, cls):
                each.meta = next((e.meta for e in arguments if hasattr(e, "meta")), {})
        return results


@pytest.fixture
def with_metadata(monkeypatch):
    if importlib.util.find_spec("monai") is None:
        home = types.SimpleNamespace(MetaTensor=_Double)
        monkeypatch.setitem(sys.modules, "monai.data.meta_tensor", home)
    elif not hasattr(torch.jit, "interface"):  # which MONAI 1.6 needs, and PyTorch 2.16 lacks
        monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    cls = importlib.import_module("monai.data.meta_tensor").MetaTensor

    def wrap(x):
        x = x.as_subclass(cls) if cls is _Double else cls(x)
        x.meta = {"patient": 7}
        return x

    return wrap


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_has_the_bits_of_a_plain_one(call, with_metadata):
    x, weight, bias = call.arguments(torch.float32)
    found, exact = (call.ours(each, weight, bias) for each in (with_metadata(x), x))
    assert found.meta["patient"] == 7
    assert_close(found.as_subclass(torch.Tensor), exact, rtol=0, atol=0, check_stride=True)


def network():
    layers = [nn.Conv2d(6, 6, 1), nn.InstanceNorm2d(6, affine=True), nn.LeakyReLU(inplace=True)]
    layers += [nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.Mish(inplace=True)]
    layers += [nn.Conv2d(6, 6, 1), LOOK_ALIKES["ChannelsFirst"].make(), nn.PReLU()]
    return convert(randomized(nn.Sequential(*layers, nn.Conv2d(6, 6, 1))))


def test_explain_finds_the_calls_on_the_kernels(with_metadata):
    verdicts = explain(network(), with_metadata(torch.randn(SHAPE)))
    assert [each.kernel_calls for each in verdicts] == [1, 1, 1]


@pytest.mark.parametrize("autocast", [False, True])
def test_recompute_keeps_only_the_inputs(autocast, with_metadata):
    model, x = network(), torch.randn(SHAPE).to(memory_format=torch.channels_last)

    def step(context):
        twin = copy.deepcopy(model)
        with torch.autocast("cpu", enabled=autocast), counting() as sizes, context():
            loss = twin(with_metadata(x)).float().sum()
        loss.backward()
        return len(sizes), [each.grad for each in twin.parameters()], twin.state_dict()

    count, *found = step(recompute)
    assert count == 4  # the model's, and those of the norms
    assert_close(found, step(contextlib.nullcontext)[1:], rtol=0, atol=0)
