"""Under recompute() the results of norms are not kept, and every result has the same bits."""

import contextlib
import copy
import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulator import torch_double
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pynorm.torch
from pynorm.distributed._communicator import Communicator, Link
from pynorm.torch import functional as ours
from pynorm.torch import recompute
from pynorm.torch._routes import _kernel

from .fusing import Model, Traced, fused
from .layers import LOOK_ALIKES
from .support import CALLS, PassOperators, cotangent, randomized

SHAPE = (4, 6, 5, 6)
assert_same_bits = functools.partial(assert_close, rtol=0, atol=0)
either_layout = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def step(function, context=contextlib.nullcontext, dtype=torch.float32, layout=None, **options):
    """All results where a convolution reads `function(x, w, b)`, and whether that is kept."""
    torch.manual_seed(0)
    leaves = CALLS["group"].arguments(dtype)
    x = leaves[0].clone(memory_format=layout or torch.contiguous_format)
    with context():
        y = function(x, *leaves[1:])
        leaves.append(torch.randn(3, y.shape[1], 1, 1, dtype=y.dtype, requires_grad=True))
        z = F.conv2d(y, leaves[-1])
    memory = weakref.ref(y.untyped_storage())
    del y
    is_kept = memory() is not None
    found = torch.autograd.grad(z, leaves, cotangent(z), materialize_grads=True, **options)
    return [z, *found], is_kept


def is_kept(function, **options):
    """The bits must be the same either way."""
    (exact, before), (found, now) = step(function, **options), step(function, recompute, **options)
    assert before
    assert_same_bits(found, exact)
    return now


def norm(x, weight, bias):
    return ours.group_norm(x, 2, weight, bias)


# Their results would need a tensor as large as themselves, which their nodes do not save.
KEPT = {"rms, weight per token, bias", "instance, frozen, skip"}
NORMS = {name: call.ours for name, call in CALLS.items() if not name.startswith("add ")} | {
    "add layer": lambda x, w, b: ours.add_layer_norm(x, x.flip(0), [6], w, b)[0],
    "add rms, wide stream": lambda x, w, b: ours.add_rms_norm(
        x.bfloat16(), x.flip(0).float(), [6], w, total_dtype=torch.float32
    )[0],
    "zero weight, relu": lambda x, w, b: ours.group_norm(x, 2, w * 0, b, activation="relu"),
}


@either_layout
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_every_norm(name, dtype, layout):
    assert is_kept(NORMS[name], dtype=dtype, layout=layout) == (name in KEPT)


def _part_in_place(y):
    y[:, :2].relu_()
    return y


FOLLOWERS = {
    "relu": F.relu,
    "relu_": torch.relu_,
    "leaky_relu_": nn.LeakyReLU(0.2, inplace=True),
    "silu": F.silu,
    "silu_": nn.SiLU(inplace=True),
    "gelu": nn.GELU("tanh"),
    "prelu": lambda y: F.prelu(y, torch.linspace(0, 1, 6)),
    "swish": lambda y: y * y.sigmoid(),
    "swish in place": lambda y: y.mul_(y.sigmoid()),
    "hardswish_": nn.Hardswish(inplace=True),
    "views": lambda y: F.silu(y.transpose(1, 3)[1:, :, ::2]).unsqueeze(0)[0],
    "reshape": lambda y: y.reshape(4, 30, 2, 3),
    "a part in place": _part_in_place,
    "casts": lambda y: F.silu(y.half()).type_as(torch.ones(1, dtype=torch.float64)),
    "contiguous": lambda y: y.mT.contiguous(),
    "idle dropout": lambda y: F.dropout(y, 0.0).relu(),
    "causal padding": lambda y: F.pad(torch.cat([y[:, :, -2:].clone(), y], dim=2), [1, 1, 1, 0]),
    "a skip connection": lambda y: torch.cat((torch.randn_like(y[:, :0].sum(1, True)), y), 1),
    "another norm": lambda y: ours.instance_norm(y.relu()),
}


@either_layout
@pytest.mark.parametrize("follower", FOLLOWERS.values(), ids=FOLLOWERS)
def test_what_follows_from_a_result(follower, layout):
    assert not is_kept(lambda *arguments: follower(norm(*arguments)), layout=layout)


def _unrecorded(y):
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        y.detach().numpy()[...] *= 2
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class _Marked(torch.Tensor):
    pass


WRITES = {
    "recorded": lambda y: y.add_(1),
    "no_grad": _unrecorded,
    "through a view": lambda y: y.detach()[0].neg_(),
    "data": lambda y: y.data.neg_(),
    "a subclass's data": lambda y: y.as_subclass(_Marked).data.neg_(),
    "other data": lambda y: setattr(y, "data", y.detach().sign()),
    "numpy": _Doubled.apply,
    "foreach": lambda y: torch._foreach_neg_([y.detach()]),
    "out": lambda y: torch.tanh(torch.ones(SHAPE), out=y.detach()),
    "as integers": lambda y: y.detach().view(torch.int32).add_(1000),
    "dropout": lambda y: F.dropout(y, inplace=True),
}


@pytest.mark.parametrize("before", [lambda y: y, F.silu], ids=["norm", "activation"])
@pytest.mark.parametrize("after", [lambda y: y, torch.Tensor.double], ids=["saved", "cast"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_result_that_is_changed_before_it_is_saved_is_kept(before, write, after):
    def function(*arguments):
        write(y := before(norm(*arguments)))
        return after(y)

    assert is_kept(function)


def gradients(function, context):
    """Of a linear layer, where `function(x, read)` hands it tensors."""
    torch.manual_seed(0)
    x, weight = torch.randn(SHAPE, requires_grad=True), torch.randn(3, 6, requires_grad=True)
    with context():
        loss = function(x.clone(), lambda y: F.linear(y, weight).sin().sum())
    return torch.autograd.grad(loss, weight)


def on_the_host():
    stack = contextlib.ExitStack()
    stack.enter_context(save_on_cpu())
    stack.enter_context(recompute())
    return stack


@pytest.mark.parametrize("context", [recompute, on_the_host])
@pytest.mark.parametrize("cut", [lambda y: y, torch.Tensor.detach], ids=["attached", "detached"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_the_input_may_change_if_the_norm_needs_no_backward_pass(write, cut, context):
    def function(x, read):
        y = ours.group_norm(x, 2)
        loss = read(cut(y.relu()))
        write(x)
        return loss + read(cut(y))

    assert_same_bits(gradients(function, context), gradients(function, contextlib.nullcontext))


@pytest.mark.parametrize("context", [recompute, on_the_host])
def test_an_input_that_changes_after_the_context_is_an_error_unless_detached(context):
    def function(cut, context, x, read):
        with context():
            loss = read(cut(ours.group_norm(x, 2)))
        x.neg_()
        return loss

    def found(*how):
        return gradients(functools.partial(function, *how), contextlib.nullcontext)

    detach = torch.Tensor.detach
    assert_same_bits(found(detach, context), found(detach, contextlib.nullcontext))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found(lambda y: y, context)


@pytest.mark.parametrize("write", ["data", "numpy", "a subclass's data"])
def test_a_write_that_autograd_misses_reaches_what_has_saved_the_result(write):
    def function(x, read):
        y = ours.group_norm(x, 2)
        loss = read(y) + read(y.relu())
        WRITES[write](y)
        return loss

    assert_same_bits(gradients(function, recompute), gradients(function, contextlib.nullcontext))


class _Reusing(torch.autograd.Function):
    """Its backward pass takes what it has saved for scratch memory."""

    @staticmethod
    def forward(ctx, y, scale):
        ctx.save_for_backward(y)
        return y * scale

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].detach().numpy()[...] = 1
        return ctx.saved_tensors[0] * gradient, gradient.sum()


def test_a_custom_backward_pass_may_write_to_what_it_has_saved():
    def function(x, read):
        y = ours.group_norm(x, 2)
        return _Reusing.apply(y, read(y.relu())).sum()

    assert_same_bits(gradients(function, recompute), gradients(function, contextlib.nullcontext))


@pytest.mark.parametrize("changed", ["x", "y", "weight", "unrelated"])
def test_a_change_after_saving_is_still_an_error(changed):
    x, weight, bias = (each.clone() for each in CALLS["group"].arguments())
    tensors = {"x": x, "weight": weight, "unrelated": x + 1}
    with recompute():
        tensors["y"] = norm(x, weight, bias)
        loss = (tensors["y"] * tensors["unrelated"]).sum()
    tensors.pop(changed).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_autograd_would_not_have_saved_may_change():
    def function(x, weight, bias):
        running, bias, skip = torch.ones(2, 6), bias.clone(), x.cos()
        y = torch.cat([skip, ours.batch_norm(x, *running, weight, bias)], 1)
        for each in bias, skip:
            each.detach().add_(1)
        return y

    assert not is_kept(function)


@contextlib.contextmanager
def counting():
    """The bytes of all activations that reach the hooks around it."""
    sizes = {}

    def pack(tensor):
        if tensor.dim() > 2 and tensor.shape[0] == SHAPE[0]:
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def network():
    block = lambda *layers: nn.Sequential(nn.Conv2d(6, 6, 1), *layers)  # noqa: E731
    model = nn.Sequential(
        block(nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        block(nn.InstanceNorm2d(6, affine=True), nn.Mish(inplace=True)),
        block(LOOK_ALIKES["ChannelsFirst"].make(), nn.Tanh()),
        block(LOOK_ALIKES["Widening"].make()),
        nn.Linear(6, 2),
    )
    return pynorm.torch.convert(randomized(model))


def train(run, autocast=False):
    """`run(model, x)` is the forward pass."""
    torch.manual_seed(0)
    model, x = network(), torch.randn(SHAPE, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        y = run(model, x)
    y.float().sin().sum().backward()
    return y, x.grad, [each.grad for each in model.parameters()], model.state_dict()


def within(*contexts):
    def run(model, x):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return model(x)

    return run


@pytest.mark.parametrize("autocast", [False, True])
def test_a_network_keeps_only_its_input_and_those_of_its_norms(autocast):
    with counting() as sizes:
        found = train(within(recompute), autocast)
    assert_same_bits(found, train(within(), autocast))
    size = torch.Size(SHAPE).numel() * (2 if autocast else 4)
    assert sum(each == size for each in sizes.values()) == 5
    assert max(sizes.values()) == size


def checkpointed(run, **options):
    return lambda model, x: checkpoint(run, model, x, **options)


def around(run):
    return lambda model, x: within(recompute)(lambda x: run(model, x), x)


def transposing():
    """As save_on_cpu(pin_memory=True), these give a tensor back with other strides."""
    return saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t)


WAYS = {
    "nested": within(recompute, recompute),
    "inside save_on_cpu": within(save_on_cpu, recompute),
    "around save_on_cpu": within(recompute, save_on_cpu),
    "under a mode and hooks": within(save_on_cpu, recompute, PassOperators),
    "inside a checkpoint": checkpointed(within(recompute), use_reentrant=False),
    "around a checkpoint": around(checkpointed(within(), use_reentrant=False)),
    "inside a reentrant checkpoint": checkpointed(within(recompute), use_reentrant=True),
    "around a reentrant checkpoint": around(checkpointed(within(), use_reentrant=True)),
}


@pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)
def test_it_composes(run):
    exact = train(checkpointed(within(), use_reentrant=False))
    found = train(run)
    assert_same_bits(found[:3], exact[:3])
    with recompute():  # around the backward pass too
        assert_same_bits(train(run)[:3], exact[:3])


class _Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        y = function(*arguments, **(keywords or {}))
        return y.round() if function is torch.ops.aten.silu.default else y


def test_what_a_mode_has_computed_is_kept():
    def activated(*arguments):
        y = norm(*arguments)
        with _Rounding():
            return F.silu(y)

    assert is_kept(activated)
    assert is_kept(lambda *arguments: within(_Rounding)(lambda _: norm(*arguments), None))


def test_an_input_that_comes_back_with_other_strides_gives_the_same_result():
    @contextlib.contextmanager
    def both():
        with transposing(), recompute():
            yield

    function = lambda x, w, b: norm(x + 100, w, b)  # noqa: E731
    found, exact = (step(function, e, layout=torch.channels_last) for e in (both, transposing))
    assert_same_bits(found[0][-1], step(function, layout=torch.channels_last)[0][-1])
    assert_close(found[0], exact[0], rtol=1e-4, atol=1e-3)


def test_second_derivatives():
    def penalty(context):
        results, _ = step(lambda *given: F.silu(norm(*given)), context, create_graph=True)
        return results

    assert_same_bits(penalty(recompute), penalty(contextlib.nullcontext))
    x, weight, bias = CALLS["group"].arguments(shape=(2, 6, 2))
    function = recompute()(lambda *given: F.silu(norm(*given)).square())
    assert torch.autograd.gradgradcheck(function, (x, weight, bias), fast_mode=True)


def test_a_result_is_made_once_in_each_backward_pass_and_then_let_go():
    x, weight, bias = CALLS["group"].arguments()
    with recompute():
        y = F.silu(norm(x, weight, bias))
        loss = sum(F.linear(each, weight).sum() for each in (y, y, y.float().double()))
    made, forward = [], _kernel.forward

    def noting(*arguments):
        made.append(weakref.ref((y := forward(*arguments)).untyped_storage()))
        return y

    with mock.patch.object(_kernel, "forward", noting):
        for count in 1, 2:
            loss.backward(retain_graph=True)
            assert [each() for each in made] == [None] * count


def test_a_graph_that_is_dropped_frees_its_tensors_at_once():
    gc.disable()
    try:
        with recompute():
            x = torch.randn(SHAPE, requires_grad=True) + 1
            y = ours.group_norm(x, 2).relu_()
            z = y.exp()
        y, memory = y.detach(), weakref.ref(x.untyped_storage())
        del x, z
        assert memory() is None
    finally:
        gc.enable()


def test_a_long_chain_does_not_recurse_far():
    def function(x, weight, bias):
        for _ in range(300):
            x = norm(x, weight.sign(), None)
        return x

    assert_same_bits(step(function, recompute)[0], step(function)[0])


@pytest.mark.parametrize("is_inside", [False, True])
def test_with_a_compiled_model(is_inside):
    torch.compiler.reset()

    def block(x, weight, bias):
        with recompute() if is_inside else contextlib.nullcontext():
            return F.silu(norm(x, weight, bias))

    function = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_close(step(function, recompute)[0], step(block)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.emulated
@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("name", ["instance, silu", "batch, skip, relu", "add layer"])
def test_on_the_emulated_gpu(name):
    with torch_double.tensors_on_a_card():
        assert not is_kept(NORMS[name], layout=torch.channels_last)


@pytest.mark.emulated
@pytest.mark.usefixtures("emulated")
def test_on_the_emulated_gpu_the_ranks_do_not_meet_again():
    class Shifted(Communicator):
        """The other rank holds other values."""

        meetings = 0

        def _exchange(self, layer, mine):
            Shifted.meetings += 1
            return np.stack([mine, mine + (np.arange(len(mine)) > 0) * (not layer.backward)])

        all_gather = None

    def function(x, weight, bias):
        layer = pynorm.torch.SyncBatchNorm(6, activation="silu")
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    def link_to(name, backward, is_masked=False):
        return Link(Shifted(0, 2), "", backward), 2

    with (
        mock.patch("pynorm.torch._modules._channel_layers.name_if_shared", lambda _: "ranks"),
        mock.patch("pynorm.torch._norm.link_to", link_to),
        torch_double.tensors_on_a_card(),
    ):
        assert not is_kept(function)
    assert Shifted.meetings == 4  # in both passes, with and without


def _decoder(m, x):
    x = m.second(F.pad(F.silu(m.group(m.first(x))), [1, 1, 1, 1]))
    return m.first(m.batch(x).relu())


@pytest.mark.parametrize("autocast", [False, True])
def test_the_back_end_keeps_only_the_inputs(autocast):
    layers = {"group": nn.GroupNorm(2, 6), "batch": nn.BatchNorm2d(6)}
    model = Model(_decoder, first=nn.Conv2d(6, 6, 1), second=nn.Conv2d(6, 6, 3), **layers)
    x, results, counts = torch.randn(SHAPE, requires_grad=True), [], []
    for is_on in False, True:
        torch.compiler.reset()
        twin, backend = copy.deepcopy(randomized(model) if not is_on else model), Traced(aot=True)
        backend.recompute = is_on
        with counting() as sizes, torch.autocast("cpu", enabled=autocast):
            y = torch.compile(twin, backend=backend, fullgraph=True)(x)
        gradients = torch.autograd.grad(y, [x, *twin.parameters()], cotangent(y))
        results.append([y, gradients, twin.state_dict()])
        counts.append(len(sizes))
    assert counts == [5, 3]
    assert_same_bits(*results)


@pytest.mark.parametrize("written", ["cache", "bias"])
def test_the_back_end_does_not_recompute_from_what_the_graph_overwrites(written):
    def function(m, x):
        y = m.last(torch.cat([2 * m.cache, F.group_norm(x, 2, m.weight, m.bias)], 1))
        with torch.no_grad():
            getattr(m, written).add_(1)
        return y

    model = Model(function, weight=torch.randn(6), bias=torch.randn(6), last=nn.Conv2d(12, 6, 1))
    model.register_buffer("cache", torch.randn(SHAPE))
    backend = Traced(aot=True)
    backend.recompute = True
    assert fused(model, [torch.randn(SHAPE)], backend=backend) == ["group"]


def test_under_the_back_end_a_buffer_may_change_before_the_backward_pass():
    def function(m, x):
        return m.last(torch.cat([m.cache.relu(), m.group(x)], 1))

    model = Model(function, group=nn.GroupNorm(2, 6), last=nn.Conv2d(12, 6, 1))
    model.register_buffer("cache", torch.randn(SHAPE))
    backend, x = Traced(aot=True), torch.randn(SHAPE)
    backend.recompute = True
    torch.compiler.reset()
    losses = [each(x).sum() for each in (model, torch.compile(model, backend=backend))]
    exact = torch.autograd.grad(losses[0], model.last.weight)
    model.cache.data.neg_()
    assert_close(torch.autograd.grad(losses[1], model.last.weight), exact, rtol=1e-4, atol=1e-4)


def test_the_back_end_then_takes_small_norms_that_have_a_gradient():
    model, x = nn.Sequential(nn.GroupNorm(2, 6), nn.Conv2d(6, 6, 1)), torch.randn(SHAPE)
    backends = [Traced(force=False), Traced(force=False)]
    for each in backends:
        each.recompute = True
    assert fused(model, [x], backend=backends[0]) == ["group"]
    assert "recomputed" in backends[0].code  # or a cache would serve the graph that keeps it
    with torch.no_grad():
        assert fused(model, [x], backend=backends[1]) == [
            "left: it is too small to be worth a call"
        ]
