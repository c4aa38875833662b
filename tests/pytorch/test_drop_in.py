"""What PyTorch's layers do besides computing a value, ours do."""

import contextlib
import copy
import functools
import pickle
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import pynorm.torch
from pynorm.torch import functional as ours

from .support import CALLS, Blocked, PassOperators, cotangent, on_kernels, randomized

# Each takes x's shape.
LAYERS = {
    "layer": lambda s: nn.LayerNorm(s[-1]),
    "layer, two axes, no bias": lambda s: nn.LayerNorm(s[-2:], bias=False),
    "rms": lambda s: nn.RMSNorm(s[-1], eps=1e-6),
    "group": lambda s: nn.GroupNorm(2 - s[1] % 2, s[1]),
    "instance": lambda s: getattr(nn, f"InstanceNorm{len(s) - 2}d")(s[1], affine=True),
    "instance, tracking": lambda s: getattr(nn, f"InstanceNorm{len(s) - 2}d")(
        s[1], affine=True, track_running_stats=True
    ),
    "batch": lambda s: getattr(nn, f"BatchNorm{len(s) - 2}d")(s[1]),
    "batch, average": lambda s: getattr(nn, f"BatchNorm{len(s) - 2}d")(s[1], momentum=None),
    "batch, plain": lambda s: getattr(nn, f"BatchNorm{len(s) - 2}d")(
        s[1], affine=False, track_running_stats=False
    ),
}
SHAPE = (3, 4, 5)
WITH_BIAS = ["layer", "group", "instance", "instance, tracking", "batch"]
every_layer = pytest.mark.parametrize("name", WITH_BIAS)
either_graph = pytest.mark.parametrize("create_graph", [False, True])


def twins(name, shape=SHAPE):
    theirs = randomized(LAYERS[name](shape)).double()
    return pynorm.torch.convert(copy.deepcopy(theirs)), theirs


def leaf(shape=SHAPE):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class PassFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


def selectively(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


MODES = [contextlib.nullcontext, contextlib.nullcontext, PassOperators, PassFunctions]
WRAPPERS = {
    "none": lambda layer, x: layer(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "checkpoint with more": lambda f, x: checkpoint(lambda x: f(x).sin(), x, use_reentrant=False),
    "selective": selectively(CheckpointPolicy.PREFER_RECOMPUTE),
}


def random_input(rng, shape):
    """Any order of axes, channels last most often, with gaps and broadcast axes here and there."""
    axes = range(len(shape))
    order = rng.choice([list(axes), [0, *axes[2:], 1], rng.sample(axes, len(axes))])
    steps = [rng.choice([1, 1, 1, 1, 1, 2, 0]) for _ in axes]
    memory = torch.randn([shape[a] * steps[a] or 1 for a in order], dtype=torch.float64)
    x = memory[tuple(slice(None, None, steps[a] or 1) for a in order)]
    return x.permute([order.index(a) for a in axes]).expand(shape)


def significant_strides(y):
    return [stride for stride, length in zip(y.stride(), y.shape, strict=True) if length > 1]


def step(layer, x, wrapper, modes, needs, create_graph):
    leaves = [x.detach(), *layer.parameters()]
    for each, need in zip(leaves, needs, strict=False):
        each.requires_grad_(need)
    with modes[0]():
        y = wrapper(layer, leaves[0])
    leaves, gradients = [each for each in leaves if each.requires_grad], ()
    if leaves:
        with modes[1]():
            gradients = torch.autograd.grad(y, leaves, cotangent(y), create_graph=create_graph)
    return y, gradients, layer.state_dict(), y.requires_grad


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_pytorchs_in_any_setting(name):
    rng, compared = random.Random(name), 0
    for _ in range(80):
        shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(3, 5))]
        x, training = random_input(rng, shape), rng.random() < 0.7
        wrapper, modes = rng.choice(list(WRAPPERS)), rng.choices(MODES, k=2)
        needs = [rng.random() < 0.7 for _ in range(3)]
        needs[0] |= name == "group"  # or PyTorch's backward pass crashes on channels last
        setting = [WRAPPERS[wrapper], modes, needs, rng.random() < 0.2]
        layer, theirs = (each.train(training) for each in twins(name, shape))
        label = f"{shape} {x.stride()} {training} {wrapper} {setting[1:]}"
        try:  # outside the wrappers, which an exception leaves active in PyTorch 2.11
            copy.deepcopy(theirs)(x)
        except ValueError as error:  # too few values
            with pytest.raises(ValueError, match=re.escape(str(error))):
                layer(x)
            continue
        y, *exact = step(theirs, x, *setting)
        found_y, *found = step(layer, x, *setting)
        assert_close(
            (found_y, found), (y, exact), rtol=1e-7, atol=1e-7, msg=f"{label}: {{}}".format
        )
        # PyTorch's RMS norm is several operations, whose strides for length 1 follow no rule.
        strides = significant_strides if name == "rms" else torch.Tensor.stride
        if name.startswith("instance") and strides(found_y) != strides(y):  # it keeps channels last
            y = F.batch_norm(x, None, None, training=True) if x.numel() > x.shape[1] else y
        assert strides(found_y) == strides(y), label
        compared += 1
    assert compared > 50


@pytest.mark.parametrize("dim", [1, -1])
def test_normalize_lays_its_result_out_as_pytorch_does(dim):
    rng = random.Random(0)
    for _ in range(200):
        x = random_input(rng, [rng.choice([1, 2, 3]) for _ in range(rng.randint(2, 5))])
        found, exact = (significant_strides(f.normalize(x, dim=dim)) for f in (ours, F))
        assert found == exact, (x.shape, x.stride())


@pytest.mark.parametrize(
    ("name", "policy"),
    [(name, CheckpointPolicy.PREFER_RECOMPUTE) for name in CALLS]
    + [(name, CheckpointPolicy.MUST_SAVE) for name in ("layer", "group", "batch, relu")],
)
def test_selective_checkpointing_stays_on_the_kernels(name, policy):
    call = CALLS[name]
    x, weight, bias = call.arguments()
    with on_kernels():
        y = selectively(policy)(call.ours, x, weight, bias)
        found = torch.autograd.grad(y, x, cotangent(y))
    assert_close(found, torch.autograd.grad(call.theirs(x, weight, bias), x, cotangent(y)))


@every_layer
def test_an_absent_gradient_stays_absent(name):
    layer, x = twins(name)[0], leaf()
    Blocked.apply(layer(x)).sum().backward()
    assert [x.grad, layer.weight.grad, layer.bias.grad] == [None] * 3


@every_layer
def test_a_gradient_that_is_implicitly_zero(name):
    layer, x = twins(name)[0], leaf()
    leaves = [x, *layer.parameters()]
    found = torch.autograd.grad(layer(x).sgn().sum(), leaves)
    assert_close(found, [torch.zeros_like(each) for each in leaves])


@every_layer
def test_a_gradient_that_is_lazily_negated(name):
    (layer, theirs), x, dy = twins(name), leaf(), leaf().detach()
    found = torch.autograd.grad(layer(x), [x, *layer.parameters()], torch._neg_view(dy))
    assert_close(found, torch.autograd.grad(theirs(x), [x, *theirs.parameters()], -dy))


@every_layer
@either_graph
def test_parameters_may_be_frozen_between_the_passes(name, create_graph):
    x = leaf()

    def dx(layer):
        y = layer(x)
        layer.requires_grad_(False)
        return torch.autograd.grad(y, x, cotangent(y), create_graph=create_graph)

    assert_close(*map(dx, twins(name)))


@every_layer
@either_graph
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["same dtype", "other dtype"])
def test_the_bias_may_change_between_the_passes(name, create_graph, dtype):
    (layer, theirs), x = twins(name), leaf()
    layer.bias.data = layer.bias.data.to(dtype)
    y = layer(x)
    with torch.no_grad():
        layer.bias.add_(1)
    found = torch.autograd.grad(
        y, [x, *layer.parameters()], cotangent(y), create_graph=create_graph
    )
    exact = torch.autograd.grad(theirs(x), [x, *theirs.parameters()], cotangent(y))
    assert_close(found, (*exact[:2], exact[2].to(dtype)))


@every_layer
def test_backward_frees_what_was_saved(name):
    saved = []

    def pack(tensor):
        saved.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = twins(name)[0](leaf())
    assert len(saved) >= 4  # the statistics too, where hooks can offload them
    y.sum().backward()
    assert [each() for each in saved] == [None] * len(saved)


@pytest.mark.parametrize("wrapper", ["none", "selective"])
@pytest.mark.parametrize(
    "layout", [torch.clone, lambda x: x.mT.contiguous().mT], ids=["dense", "transposed"]
)
def test_running_statistics_keep_their_version(wrapper, layout):
    layer = twins("batch")[0]
    versions = layer.running_mean._version, layer.running_var._version
    WRAPPERS[wrapper](layer, layout(leaf()))
    assert layer.running_mean.any()
    assert (layer.running_mean._version, layer.running_var._version) == versions


@every_layer
@either_graph
@pytest.mark.parametrize("training", [False, True])
def test_an_empty_batch_gives_zero_gradients_and_moves_no_statistics(name, training, create_graph):
    layer, x = twins(name)[0].train(training), leaf((0, *SHAPE[1:]))
    running = [each.clone() for each in layer.buffers()][:2]
    y = layer(x)
    dx, *others = torch.autograd.grad(y.sum(), [x, *layer.parameters()], create_graph=create_graph)
    assert y.shape == dx.shape == x.shape
    assert_close(others, [torch.zeros_like(each) for each in layer.parameters()])
    assert_close(list(layer.buffers())[:2], running)


def refusing(tensor):
    raise RuntimeError("no room to save it")


@pytest.mark.parametrize("name", ["batch", "instance, tracking"])
@pytest.mark.parametrize("cause", ["inference tensor", "hook"])
def test_a_batch_that_cannot_be_saved_moves_no_statistics(name, cause):
    layer = twins(name)[0]
    before = copy.deepcopy(layer.state_dict())
    with torch.inference_mode(cause == "inference tensor"):
        x = leaf().detach() + 5
    hooks = torch.autograd.graph.saved_tensors_hooks(refusing, refusing)
    with (
        pytest.raises(RuntimeError, match="save"),
        hooks if cause == "hook" else torch.enable_grad(),
    ):
        layer(x)
    assert_close(layer.state_dict(), before)


def test_a_batch_that_fails_is_not_counted():
    layer = twins("batch, average")[0]
    before = copy.deepcopy(layer.state_dict())
    for x in leaf((1, 4, 1)), leaf((3, 5, 2)):
        with pytest.raises((ValueError, RuntimeError)):
            layer(x)
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("name", ["layer", "group", "batch"])
@pytest.mark.parametrize("freed", ["x", "weight"])
@pytest.mark.parametrize("when", ["forward", "backward", "create_graph", "mode"])
def test_a_freed_storage_is_an_error_and_not_a_crash(name, freed, when):
    layer, x = twins(name)[0], leaf()
    y = layer(x)
    {"x": x, "weight": layer.weight}[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has elements but no memory"):
        if when == "forward":
            layer(x)
        with PassOperators() if when == "mode" else contextlib.nullcontext():
            torch.autograd.grad(y.sum(), x, create_graph=when == "create_graph")


def test_a_weight_may_move_between_the_passes_as_sharded_ones_do():
    (layer, theirs), x = twins("layer"), leaf()
    y, storage = layer(x), layer.weight.untyped_storage()
    storage.resize_(0)
    _in_its_place = torch.zeros_like(theirs.weight)
    storage.resize_(theirs.weight.nbytes)
    layer.weight.data.copy_(theirs.weight)
    assert_close(*(torch.autograd.grad(each, x, cotangent(y)) for each in (y, theirs(x))))


@pytest.mark.parametrize("grad", [False, True])
def test_running_out_of_memory_is_pytorchs_error(grad):
    x = torch.ones(1, requires_grad=grad).expand(2**30, 2**28)
    with pytest.raises(torch.OutOfMemoryError, match="can't allocate memory") as caught:
        ours.layer_norm(x, [2**28])
    assert isinstance(caught.value, MemoryError)
    assert type(pickle.loads(pickle.dumps(caught.value))) is torch.OutOfMemoryError


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_a_weight_that_is_no_longer_a_parameter_is_found(name):
    x, (layer, theirs) = leaf(), twins(name)
    for each in layer, theirs:
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Softplus())
    assert_close(layer(x), theirs(x))
