"""Under torch.compile, which calls stay ours, and that the others are PyTorch's own graph."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import pynorm.torch
from pynorm.torch import functional as ours
from pynorm.torch._norm import Norm
from pynorm.torch._stepping_aside import stays_in_graph

from .support import CALLS, randomized, value_and_gradients

LARGE = (8, 16, 4, 64)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr("pynorm.torch._stepping_aside._LEAST_ON_A_CPU", math.prod(LARGE))
    torch.compiler.reset()


def name_of(target):
    return getattr(target, "__name__", target)


def traced(function, **options):
    """The function under Dynamo alone, and what its graphs call, as they come."""
    targets = []

    def backend(graph, _):
        calls = (node.target for node in graph.graph.nodes if "call" in node.op)
        targets.extend(str(each) if "pynorm" in str(each) else name_of(each) for each in calls)
        return graph

    return torch.compile(function, backend=backend, fullgraph=True, **options), targets


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


# Each with the passes in which it stays ours on a large input.
RULE = {
    "rows": (lambda x: ours.layer_norm(x, [64]), []),
    "a weight per head": (lambda x: ours.rms_norm(x, [64], x[0, 0]), []),
    "group, channels first": (lambda x: ours.group_norm(x, 4), []),
    "batch, channels last": (lambda x: ours.batch_norm(last(x), None, None, training=True), []),
    "frozen, skip": (lambda x: ours.batch_norm(x, torch.zeros(16), torch.ones(16), skip=x), []),
    "inner axis": (lambda x: ours.layer_norm(last(x), [16], axis=1), []),
    "outer axis": (lambda x: ours.layer_norm(x, [16], axis=1), ["training"]),
    "residual": (lambda x: ours.add_rms_norm(x, x, [64])[0], ["training"]),
    "gate": (lambda x: ours.gated_rms_norm(x, x, [64]), ["training"]),
    "modulated": (lambda x: ours.layer_norm(x, [64], x[:, :1, :1]), ["training"]),
    "activation": (lambda x: ours.group_norm(x, 4, activation="silu"), ["training"]),
    "group, channels last": (lambda x: ours.group_norm(last(x), 4), ["training", "inference"]),
}


@pytest.mark.parametrize(("function", "stays"), RULE.values(), ids=RULE)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_large_calls_stay_ours_where_the_kernels_win(function, stays, mode):
    x = torch.randn(LARGE, dtype=torch.float64, requires_grad=mode == "training")
    compiled, targets = traced(function)
    assert_close(compiled(x), function(x))
    assert ("pynorm.norm.default" in targets) == (mode in stays)


@pytest.mark.parametrize(
    ("norm", "samples", "stays"),
    [
        (Norm("layer", 1e-5, [1]), 4096, True),
        (Norm("layer", 1e-5, [1]), 4095, False),
        (Norm("group", 1e-5, [1], torch.channels_last), 4096, True),
        (Norm("group", 1e-5, [1], torch.contiguous_format, activation="silu"), 4096, False),
    ],
)
def test_on_a_gpu_only_very_large_strided_calls_stay_ours(norm, samples, stays):
    with FakeTensorMode():
        x = torch.empty(samples, *LARGE[1:], device="cuda", requires_grad=True)
    assert stays_in_graph(norm, x, None, None, {}) == stays


def test_a_dynamic_size_does_not_add_a_graph():
    compiled, targets = traced(RULE["outer axis"][0])
    for samples in 16, 2:
        x = torch.randn(samples, *LARGE[1:], requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
        compiled(x)
    assert sum("norm" in target for target in targets) == 1


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_small_calls_are_left_to_the_compiler_and_stay_right(call):
    arguments, (compiled, targets) = call.arguments(), traced(call.ours)
    assert_close(*(value_and_gradients(f, arguments) for f in (compiled, call.theirs)))
    assert not any("pynorm" in target for target in targets)


@pytest.mark.parametrize("training", [False, True])
def test_a_converted_model_gives_the_graph_of_the_unconverted_one(training):
    layers = nn.BatchNorm2d(16), nn.GroupNorm(4, 16), nn.InstanceNorm2d(16), nn.LayerNorm(64)
    theirs = randomized(nn.Sequential(*layers, nn.RMSNorm(64))).train(training)
    model, x = pynorm.torch.convert(copy.deepcopy(theirs)), torch.randn(LARGE)
    (found, our_targets), (exact, their_targets) = traced(model), traced(theirs)
    assert_close(found(x), exact(x), rtol=0, atol=0)
    assert_close(model.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert sorted(our_targets) == sorted(their_targets)
