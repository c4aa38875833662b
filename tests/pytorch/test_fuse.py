"""The back end on models: converted or not, with dynamic shapes, in regions and under DDP."""

import copy
import importlib.metadata

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import pynorm.torch
from pynorm.torch import Fusion
from pynorm.torch import functional as ours

from .fusing import Model, Traced, assert_same, fused, step
from .layers import LOOK_ALIKES
from .support import operators_run, randomized
from .test_fuse_patterns import IMAGES, ROWS, bottleneck, llama, model_of, modulated_images, rms


def network(m, x, embedding):
    y = bottleneck(m, modulated_images(m, x, embedding), x)
    rows = y.flatten(2).mT.contiguous()
    total = m.linear(rows) + rows
    return llama(m, total), total


NETWORK = ["group + modulation + silu", "batch + skip + relu", "rms + residual + weight"]


def batch(count=3, height=5, device="cpu"):
    return [torch.randn(count, 8, height, 4, device=device), torch.randn(count, 16, device=device)]


def test_a_converted_model_gives_the_same_fusions():
    assert fused(model_of(network), batch(), batch(), convert=True) == NETWORK


def test_our_layer_waits_for_its_skip():
    model = model_of(lambda m, x: (m.batch(x) + x.cos()).relu())
    assert fused(model, [torch.randn(IMAGES)], convert=True) == ["batch + skip + relu"]


@pytest.mark.parametrize("convert", [False, True])
def test_dynamic_shapes_need_one_graph(convert):
    batches = batch(), batch(7, 9), batch(2, 6)
    assert fused(model_of(network), *batches, convert=convert, dynamic=True) == NETWORK


def test_a_new_eps_is_noticed_with_dynamic_shapes():
    layer, x = nn.LayerNorm(8), torch.randn(ROWS)
    function = torch.compile(
        Model(lambda m, x: m.layer(x), layer=layer), backend=Traced(), dynamic=True
    )
    for layer.eps in 1e-5, 2.0:
        torch.testing.assert_close(function(x), layer(x))


def test_sizes_may_be_read_between_the_steps():
    def function(m, x, gate):
        x = x * F.silu(gate)
        count = x.shape[0] * x.shape[1]
        y = rms(x)
        return (y * m.w).view(count, y.shape[-1])

    inputs = [torch.randn(ROWS), torch.randn(ROWS)]
    assert fused(model_of(function), inputs, dynamic=True) == ["rms + gate + weight"]


FUSED_CALLS = {
    "layer + residual": lambda m, x, r: ours.add_layer_norm(x, r, [4], dtype=torch.float32),
    "rms + gate": lambda m, x, r: ours.gated_rms_norm(x, r, [4], gate_first=True),
    "group + skip + gelu_tanh": lambda m, x, r: ours.group_norm(
        x, 2, r[..., :1, :1], weight_offset=1, skip=r, activation="gelu_tanh"
    ),
}


@pytest.mark.parametrize(("expected", "function"), FUSED_CALLS.items(), ids=FUSED_CALLS)
def test_our_fused_calls_stay_whole(expected, function):
    inputs = torch.randn(2, *IMAGES, dtype=torch.bfloat16).unbind()
    (found,) = fused(Model(function), inputs, tolerance=3e-2)
    assert found.replace(" + cast", "") == expected


def test_a_layout_that_the_next_convolution_would_undo_is_not_made():
    convolution = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    x = torch.randn(IMAGES).to(memory_format=torch.channels_last)
    for layer, copies in (convolution, False), (nn.Flatten(), True):
        model, backend = Model(lambda m, x: m.next(F.instance_norm(x).relu()), next=layer), Traced()
        assert fused(model, [x], backend=backend) == ["instance + relu"]
        assert ("contiguous" in backend.code) == copies


def test_inference_leaves_frozen_batch_norm_alone():
    with torch.inference_mode():
        first, second, third = fused(model_of(network).eval(), batch())
    assert [first, third] == NETWORK[::2]
    assert second.startswith("left: frozen statistics")


def test_a_checkpointed_region_moves_the_statistics_once():
    model = model_of(lambda m, x: checkpoint(lambda x: m.batch(x).relu(), x, use_reentrant=False))
    twin, backend, inputs = copy.deepcopy(model), Traced(aot=True), [torch.randn(IMAGES)]
    found = step(torch.compile(twin, backend=backend, fullgraph=True), twin, inputs)
    assert_same(found, step(lambda x: model.batch(x).relu(), model, inputs), 2e-5)
    assert [each.absorbed for each in backend.fusions] == [("relu",)]


def test_distributed_data_parallel_splits_the_graph(monkeypatch):
    layers = [(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(True)) for _ in range(3)]
    blocks = nn.Sequential(*(nn.Sequential(*each) for each in layers))
    model = randomized(Model(lambda m, x: m.blocks(x), blocks=blocks))
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 300)
    twin, backend, x = copy.deepcopy(model), Traced(aot=True), torch.randn(IMAGES)
    torch.compiler.reset()
    # Not gloo, whose threads can wait for the GIL while DDP's destructor holds it and joins them.
    dist.init_process_group("fake", store=FakeStore(), world_size=1, rank=0)
    try:
        parallel = nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=3e-4)
        parallel.register_comm_hook(None, noop_hook)
        for function in model, torch.compile(parallel, backend=backend):
            function(x).sin().sum().backward()
    finally:
        dist.destroy_process_group()
    found, exact = ([p.grad for p in m.parameters()] + list(m.buffers()) for m in (twin, model))
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4)
    assert backend.code.count("def forward") > 1
    assert [each.layer for each in backend.fusions] == [f"blocks.{i}.1" for i in range(3)]


UNCOVERED = {
    "vmap": lambda x: torch.func.vmap(rms)(x),
    "jvp": lambda x: torch.func.jvp(rms, (x,), (x.cos(),))[1],
    "grad": lambda x: torch.func.grad(lambda x: rms(x).sin().sum())(x),
    "negative eps": lambda x: F.layer_norm(x, [8], eps=-1e-9),
    "a size from data": lambda x: F.layer_norm(x[x[..., 0] > 0], [8]),
}


@pytest.mark.parametrize("function", UNCOVERED.values(), ids=UNCOVERED)
def test_what_the_kernels_do_not_cover_is_left(function):
    with torch.no_grad():
        found = fused(Model(lambda m, x: function(x)), [torch.randn(ROWS)])
    assert all(each.startswith("left") for each in found)


def test_a_subclass_is_left():
    x, backend = torch.randn(ROWS), Traced()
    y = torch.compile(rms, backend=backend)(TwoTensor(x, x.cos()))
    torch.testing.assert_close(y.b, rms(x.cos()))
    assert "pynorm" not in backend.code


def test_the_list_names_layers_and_reasons():
    blocks = nn.ModuleDict({"large": nn.GroupNorm(2, 8), "small": nn.LayerNorm(8)})
    model = Model(lambda m, x: m.blocks.small(m.blocks["large"](x).relu()[0, 0]), blocks=blocks)
    backend = Traced(force=False)
    torch.compile(model, backend=backend)(torch.randn(4, 8, 4096, 8))
    assert backend.fusions[0] == Fusion("blocks.large", "group", ("relu",))
    assert list(map(str, backend.fusions)) == [
        "blocks.large: group norm + relu",
        "blocks.small: layer norm, left to Inductor: it is too small to be worth a call",
    ]


@pytest.mark.parametrize("convert", [False, True])
def test_a_language_model(convert):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "vocab_size": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(num_hidden_layers=1, use_cache=False, **sizes, **heads)
    qwen = transformers.Qwen3Model(config)
    model = randomized(Model(lambda m, x: m.qwen(inputs_embeds=x).last_hidden_state, qwen=qwen))
    found = fused(model, [torch.randn(2, 5, 16)], convert=convert, tolerance=1e-4)
    assert [each.removesuffix(" + weight") for each in found] == ["rms"] * 3 + [
        "rms + residual"
    ] * 2


def test_the_entry_point_passes_mode_and_options_on(monkeypatch):
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="pynorm")
    assert entry.load() is torch._dynamo.lookup_backend("pynorm")
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, _, config_patches, **__: seen.append(config_patches) or graph,
    )
    for keywords in {"mode": "reduce-overhead"}, {"options": {"max-autotune": True}}:
        torch.compile(lambda x: x + 1, backend="pynorm", **keywords)(torch.ones(1))
    assert seen == [{"triton.cudagraphs": True}, {"max_autotune": True}]


def test_an_option_of_the_wrong_type_is_refused_as_by_inductor():
    function = torch.compile(lambda x: x @ x, backend="pynorm", options={"nan_asserts": "false"})
    with pytest.raises(Exception, match="nan_asserts"):
        function(torch.eye(2))


def test_a_float_outside_any_norm_adds_no_graph_for_each_value():
    backend = Traced()
    function = torch.compile(lambda x, damping: x / (x.square() + damping).sqrt(), backend=backend)
    for damping in range(5):
        function(torch.randn(ROWS), damping + 0.5)
    assert backend.code.count("def forward") == 2


# Dynamo cannot trace PyTorch's own cumulative average.
@pytest.mark.parametrize("name", [name for name in LOOK_ALIKES if name != "Averaging"])
def test_it_knows_each_layer_that_convert_knows(name):
    case = LOOK_ALIKES[name]
    model = Model(lambda m, *inputs: m.layer(*inputs), layer=randomized(case.make()))
    (found,) = fused(model, [torch.randn(case.shape) for _ in range(case.inputs)])
    (verdict,) = pynorm.torch.explain(pynorm.torch.convert(model))
    kind, *absorbed = found.split(" + ")
    assert kind in verdict.reason or (name == "Frozen" and "frozen" in kind)
    assert ("gate" in absorbed) == ("gated_" in verdict.reason)
    assert ("activation=" in verdict.reason) == any("lu" in e or e == "gate" for e in absorbed)


def test_the_named_back_end_trains_through_inductor(monkeypatch):
    monkeypatch.setattr("pynorm.torch._routes._cost.why_traced", lambda *_: None)
    model = model_of(network)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    function = torch.compile(twin, backend="pynorm", fullgraph=True, dynamic=True)
    for inputs in batch(), batch(7, 9):
        assert_same(step(function, twin, inputs), step(model, model, inputs), 2e-5)
    with operators_run() as names:
        step(function, twin, inputs)
    assert {"pynorm::norm", "pynorm::norm_backward"} <= names


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_a_gpu(mode):
    backend, inputs = pynorm.torch.Backend(force=True), batch(device="cuda")
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert fused(model_of(network).cuda(), inputs, backend=backend, mode=mode) == NETWORK
