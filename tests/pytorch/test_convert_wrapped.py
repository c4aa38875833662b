"""Layers that accelerate, `parametrize`, pruning or `fully_shard` have changed, before or after."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from pynorm.torch import convert, explain, revert

from .layers import BatchNormAct, Gated, Scaled
from .support import assert_near, on_kernels, randomized, value_and_gradients

KINDS = [nn.LayerNorm, nn.BatchNorm2d, Scaled, BatchNormAct]
X = torch.arange(432.0).sin().view(3, 6, 4, 6)


def _old_forward(layer, *arguments):
    return layer._old_forward(*arguments)


def hooked(layer):
    """What accelerate's add_hook_to_module does."""
    layer._old_forward, layer.forward = layer.forward, functools.partial(_old_forward, layer)
    return layer


def unhooked(layer):
    """And its remove_hook_from_module after that."""
    layer.forward = vars(hooked(layer)).pop("_old_forward")
    return layer


WRAPPERS = {
    "hooked": hooked,
    "unhooked": unhooked,
    "parametrized": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "weight norm": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 2),
}
ORDERS = {
    "before": lambda wrap, layer: wrap(convert(layer)),
    "after": lambda wrap, layer: convert(wrap(layer)),
}


def step(layer):
    x = X.clone().requires_grad_()
    return value_and_gradients(layer, [x], [x, *layer.parameters()])


def reaches_the_kernels(layer):
    return bool(explain(layer, X)[0].kernel_calls)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapped_layer_is_converted_copied_and_reverted(kind, wrapper, order):
    plain, wrap = randomized(kind(6)), WRAPPERS[wrapper]
    layer, theirs = order(wrap, copy.deepcopy(plain)), wrap(plain)
    exact, twins = step(theirs), []
    if wrapper != "pruned":  # PyTorch copies no such layer, and pickles no parametrized one
        twins.append(copy.deepcopy(layer))
    if "hooked" in wrapper:
        twins.append(pickle.loads(pickle.dumps(layer)))
    for each in layer, *twins:
        assert reaches_the_kernels(each)
        assert_near(step(each), exact, 1e-5)
        assert not reaches_the_kernels(revert(each))
        assert_close(step(each), exact, rtol=0, atol=0)
        assert vars(each).keys() == vars(theirs).keys()
        assert type(each).__mro__[1:] == type(theirs).__mro__[1:]
        with torch.no_grad():  # a copy must use its own
            next(each.parameters()).zero_()


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_parametrization_can_be_removed(kind, order):
    layer = parametrize.remove_parametrizations(order(WRAPPERS["parametrized"], kind(6)), "weight")
    assert reaches_the_kernels(layer)
    assert type(revert(layer)) is kind


class Noisy(nn.Module):
    def forward(self, weight):
        return (weight + torch.rand_like(weight)).bfloat16()


def test_a_parametrization_is_not_run_for_a_trace_nor_trusted_with_the_dtype():
    layer, x = convert(WRAPPERS["parametrized"](Scaled(6))), X.bfloat16()
    convert(WRAPPERS["pruned"](Scaled(6)))(x)  # whose guards this layer then meets
    assert layer(x).dtype is torch.float32
    parametrize.register_parametrization(layer, "weight", Noisy(), unsafe=True)
    found, exact = (torch.manual_seed(1) and each(layer)(x) for each in (convert, revert))
    assert_close(found, exact, rtol=0, atol=0)


def closed_over(layer):
    forward = layer.forward
    layer.forward = lambda x: forward(x)
    return layer


def test_a_forward_that_is_kept_out_of_sight_survives_revert():
    look_alike, ours = (closed_over(convert(kind(6))) for kind in (Scaled, nn.LayerNorm))
    assert_close(revert(look_alike)(X), Scaled(6)(X), rtol=0, atol=0)
    with pytest.warns(
        UserWarning, match="the model stays converted: its forward has been replaced"
    ):
        revert(ours)
    assert_close(ours(X), nn.LayerNorm(6)(X))


@pytest.fixture(scope="module")
def fully_shard():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield functools.partial(fully_shard, mesh=init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_sharded_layers_are_converted_and_reverted(order, fully_shard):
    def shard(model):
        for each in *model[:-1], model:
            fully_shard(each)
        return model

    def gradients(model):
        model.zero_grad()
        (model(X) * X.cos()).sum().backward()
        return [each.grad.full_tensor() for each in model.parameters()]

    plain = randomized(nn.Sequential(*(kind(6) for kind in KINDS), Gated(6)))
    model, theirs = order(shard, copy.deepcopy(plain)), shard(plain)
    exact = gradients(theirs)
    with on_kernels():
        found = gradients(model)
    assert_close(found, exact, rtol=1e-4, atol=1e-4)
    assert_close(gradients(revert(model)), exact, rtol=0, atol=0)
    assert [type(m).__mro__[1:] for m in model] == [type(m).__mro__[1:] for m in theirs]


@pytest.mark.parametrize("strict", [False, True])
def test_a_look_alike_is_exported_with_its_own_signature(strict):
    theirs, x = randomized(Gated(6)), torch.randn(3, 6)
    layer, rows = convert(copy.deepcopy(theirs)), {0: torch.export.Dim("rows")}
    assert inspect.signature(layer.forward) == inspect.signature(theirs.forward)
    program = torch.export.export(
        layer, (x,), {"gate": -x}, dynamic_shapes={"x": rows, "gate": rows}, strict=strict
    )
    assert "pynorm" not in program.graph_module.code
    x = torch.randn(5, 6)
    assert_close(program.module()(x, gate=x), theirs(x, x))


@pytest.mark.usefixtures("always_on_kernels")
@pytest.mark.parametrize("dynamic", [False, True])
def test_look_alikes_are_compiled_whole(dynamic):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    theirs = randomized(nn.Sequential(BatchNormAct(6), Gated(6, 2), Scaled(6)))
    model = convert(copy.deepcopy(theirs))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for x in [torch.randn(5, 6, 4, 6), torch.randn(7, 6, 8, 6)][: 1 + dynamic]:
        assert_close([compiled(x), model.state_dict()], [theirs(x), theirs.state_dict()])
    assert [code.count("torch.ops.pynorm.") for code in graphs] == [3]
