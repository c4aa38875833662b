import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import pynorm.torch
from pynorm.torch import functional as ours
from pynorm.torch._norm import Norm
from pynorm.torch._routes import _graphs, _operators
from pynorm.torch._routes._operators import (
    backward_operator,
    flatten,
    flatten_backward,
    norm_operator,
)

from .layers import Scaled
from .support import CALLS, compiled, randomized, value_and_gradients

NORMS = [
    Norm("layer", 1e-5, [1]),
    Norm("rms", 1e-6, [-3], weight_offset=1.0),
    Norm("l2", 1e-12, [1, 3]),
    Norm("group", 1e-5, [1], activation="silu", num_groups=3),
    Norm("instance", 1e-5, [1], torch.contiguous_format),
    Norm("batch", 1e-5, [1], torch.channels_last),
    Norm("batch", 1e-5, [1], training=False),
]


@pytest.fixture(autouse=True)
def fresh_compiler(always_on_kernels):
    torch.compiler.reset()


def assert_all_on_kernels(graphs):
    assert any("pynorm.norm.default" in code for code in graphs)
    assert any("pynorm.norm_backward.default" in code for code in graphs)
    assert not any("aten.native_" in code or "rsqrt" in code for code in graphs)


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.kind)
def test_opcheck(norm):
    x, weight, bias = CALLS["layer"].arguments(torch.float32)
    x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    weight, bias = (
        None if norm.kind == "l2" else weight,
        None if norm.kind in ("rms", "l2") else bias,
    )
    residual = torch.randn(x.shape, requires_grad=True) if norm.kind == "rms" else None
    running = [torch.rand(6) if not norm.training else None for _ in range(2)]
    operands = {"residual": residual, "running_mean": running[0], "running_var": running[1]}
    arguments = flatten(norm, x, weight, bias, operands, norm.kind == "batch" and norm.training)
    torch.library.opcheck(_graphs.operator, arguments)

    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    torch.library.opcheck(norm_operator, arguments)
    y, total, stats, _ = norm_operator(*arguments)
    saved = [None if each is None else each.detach() for each in (x, weight, bias)]
    arguments = (y, stats, *saved, {"dtotal": total}, ["dx", "dweight", "dbias"], None)
    torch.library.opcheck(backward_operator, flatten_backward(norm, *arguments))


FUSED_NORMS = {
    "residual": Norm("layer", 1e-5, [-1], dtype=torch.float16, total_dtype=torch.float64),
    "gate": Norm("rms", 1e-5, [-1], gate_activation="silu", dtype=torch.float64),
    "skip": Norm("group", 1e-5, [1], activation="gelu", num_groups=2),
}


@pytest.mark.parametrize("name", FUSED_NORMS)
def test_opcheck_with_strided_operands_of_other_dtypes(name):
    norm, x = FUSED_NORMS[name], torch.randn(4, 5, 6, 6).transpose(1, 2)
    weight = torch.randn(4, 12, 1, 1)[:, :6] if name == "skip" else torch.randn(4, 1, 1, 9)[..., 3:]
    other = torch.randn(4, 6, 5, 12, dtype=torch.float64)[..., 6:]
    arguments = flatten(norm, x, weight, None, {name: other}, False)
    torch.library.opcheck(norm_operator, arguments, test_utils="test_faketensor")

    y, total, stats, _ = norm_operator(*arguments)
    if total is None:
        rest = (x, weight, None, {name: other}, ["dx", "dweight", f"d{name}"], None)
    else:
        rest = (total, weight, None, {"dtotal": total}, ["dx", "dweight"], x.dtype)
    arguments = flatten_backward(norm, y, stats, *rest)
    torch.library.opcheck(backward_operator, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_functions_compile_whole_onto_the_kernels(call):
    arguments = call.arguments()
    function, graphs = compiled(call.ours)
    assert_close(*(value_and_gradients(f, arguments) for f in (function, call.theirs)))
    assert_all_on_kernels(graphs)


def small_network():
    layers = nn.Sequential(
        nn.BatchNorm2d(6),
        nn.SiLU(),
        nn.GroupNorm(2, 6),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.LayerNorm(4),
        Scaled(4),
        nn.RMSNorm(4),
        nn.SyncBatchNorm(6),
    )
    theirs = randomized(layers).double()
    return pynorm.torch.convert(copy.deepcopy(theirs)), theirs


def assert_same_step(function, model, theirs, x):
    found = value_and_gradients(function, [x], [x, *model.parameters()])
    assert_close(found, value_and_gradients(theirs, [x], [x, *theirs.parameters()]))
    assert_close(model.state_dict(), theirs.state_dict())


def images(count, height=5):
    return torch.randn(count, 6, height, 4, dtype=torch.float64, requires_grad=True)


def test_dynamic_shapes_need_one_graph_each_way():
    model, theirs = small_network()
    function, graphs = compiled(model, dynamic=True)
    for x in images(3), images(7, height=9):
        assert_same_step(function, model, theirs, x)
    assert_all_on_kernels(graphs)
    assert len(graphs) == 2


def test_inductor_trains_and_evaluates():
    model, theirs = small_network()
    function = torch.compile(model, fullgraph=True)
    for _ in range(2):
        x = images(3).to(memory_format=torch.channels_last)
        assert_same_step(function, model, theirs, x)
    with torch.no_grad():
        assert_close(function.eval()(x), theirs.eval()(x))


def test_a_float32_stream_and_modulation_compile_for_dynamic_shapes():
    def block(x, stream, modulation):
        scale, shift = modulation.chunk(2, -1)
        keywords = {"weight_offset": 1.0, "total_dtype": torch.float32}
        y, total = ours.add_layer_norm(x, stream, [8], scale, shift, **keywords)
        return y + total

    function, graphs = compiled(block, dynamic=True)
    for batch, tokens in (2, 3), (4, 5):
        x, stream = torch.randn(2, batch, tokens, 8)
        arguments = [x.bfloat16(), stream.clone(), torch.randn(batch, 1, 16)]
        arguments = [each.requires_grad_() for each in arguments]
        assert_close(*(value_and_gradients(f, arguments) for f in (function, block)))
    assert_all_on_kernels(graphs)
    assert len(graphs) == 2


def test_checkpointing_inside_a_graph_updates_the_statistics_once():
    theirs = randomized(nn.BatchNorm2d(6)).double()
    model = pynorm.torch.convert(copy.deepcopy(theirs))
    function, graphs = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_same_step(function, model, theirs, images(3))
    assert_all_on_kernels(graphs)


def test_a_cumulative_average_compiles():
    theirs = nn.BatchNorm2d(6, momentum=None).double()
    model = pynorm.torch.convert(copy.deepcopy(theirs))
    function, graphs = compiled(model)
    for _ in range(3):
        assert_same_step(function, model, theirs, images(3))
    assert_all_on_kernels(graphs)


def test_an_empty_batch_leaves_the_statistics_alone():
    model = pynorm.torch.BatchNorm2d(6).double()
    assert compiled(model)[0](images(0)).shape == (0, 6, 5, 4)
    assert model.running_mean.tolist() == [0] * 6
    assert model.running_var.tolist() == [1] * 6


UNCOVERED = {
    "negative eps": lambda x: ours.layer_norm(x, [4], eps=-1e-9),
    "p=1": lambda x: ours.normalize(x, p=1),
    "jvp": lambda x: torch.func.jvp(lambda x: ours.layer_norm(x, [4]), (x,), (x.cos(),))[1],
    "vmap": torch.func.vmap(lambda x: ours.group_norm(x, 1)),
    "grad": torch.func.grad(lambda x: ours.rms_norm(x, [4]).sin().sum()),
}


@pytest.mark.parametrize("function", UNCOVERED.values(), ids=UNCOVERED)
def test_uncovered_calls_compile_too(function):
    x = images(3).detach()
    assert_close(compiled(function)[0](x), function(x))


def test_a_subclass_compiles_to_pytorchs_operator():
    x = images(3).detach()
    function, graphs = compiled(lambda x: ours.layer_norm(x, [4]))
    assert_close(function(TwoTensor(x, x.cos())).b, ours.layer_norm(x.cos(), [4]))
    assert "pynorm" not in graphs[0]


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_autograd_takes_the_graph_of_an_eager_forward_pass():
    layers = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.LayerNorm(6), nn.RMSNorm(6)
    theirs = randomized(nn.Sequential(*layers)).double()
    model = pynorm.torch.convert(copy.deepcopy(theirs))
    x = torch.randn(2, 8, 5, 6, dtype=torch.float64)
    theirs(x).sin().sum().backward()
    loss = model(x).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in theirs.parameters()])


def test_a_cached_graph_is_not_served_to_another_version(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert _operators.VERSION.startswith(pynorm.__version__ + "+")
    counts, hits = torch._dynamo.utils.counters["aot_autograd"], []
    for version in "1", "1", "2":
        monkeypatch.setattr(_operators, "VERSION", version)
        torch.compiler.reset()
        before = counts["autograd_cache_hit"]
        torch.compile(lambda x: ours.rms_norm(x, [4]))(torch.ones(4))
        hits.append(counts["autograd_cache_hit"] - before)
    assert hits == [0, 1, 0]
