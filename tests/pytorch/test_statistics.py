"""`where`, `segments`, `stats` and `moments`, on every route, against one statistic at a time."""

import contextlib
import copy
import functools
import pickle
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pynorm
import pynorm.torch
from pynorm.torch import functional as ours

from .fusing import Traced
from .support import PassOperators, compiled, on_kernels, randomized, value_and_gradients
from .training_rank import Marked

SHAPE, OFFSETS = (3, 4, 5), torch.tensor([0, 3, 3, 4, 9])
# The second sample has no value, and the third has one in each channel.
PADDING = torch.arange(5) < torch.tensor([4, 0, 1])[:, None, None]
GAPS = torch.arange(60).view(SHAPE) % 7 > 1
N, C, T = torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij")
ROW, COLUMN = torch.meshgrid(torch.tensor([0, 0, 0, 2, *[3] * 5]), torch.arange(4), indexing="ij")
MEAN = torch.linspace(-1, 1, 12, dtype=torch.float64).view(3, 4)


class Case(NamedTuple):
    call: object  # of x, the weight, the bias and keywords
    labels: torch.Tensor  # for each value, the number of its statistic
    keywords: dict
    kind: str = "centred"
    has_skip: bool = False

    def arguments(self, dtype=torch.float64):
        """x and a skip, which are NaN where they do not count, the weight and the bias."""
        x, skip = torch.randn(2, *self.labels.shape).where(self.where(), torch.nan)
        return [each.to(dtype).requires_grad_() for each in (x, skip, *torch.randn(2, 4))]

    def where(self):
        return self.keywords.get("where", torch.tensor(True)).expand(self.labels.shape)

    def ours(self, x, skip, weight, bias):
        keywords = self.keywords | ({"skip": skip} if self.has_skip else {})
        return self.call(x, weight, bias, **keywords)

    def theirs(self, x, skip, weight, bias):
        standard, where = torch.zeros_like(x), self.where()
        for label in self.labels[where].unique():
            values = x[chosen := where & (self.labels == label)]
            if stats := self.keywords.get("stats"):
                mean = 0 if stats[0] is None else stats[0].flatten()[label]
                values = (values - mean) * stats[1].flatten()[label]
            elif self.kind == "l2":
                values = values / values.square().sum().sqrt()
            else:
                values = values - values.mean() * (self.kind == "centred")
                values = values / (values.square().mean() + 1e-5).sqrt()
            standard = standard.index_put(chosen.nonzero(as_tuple=True), values)
        if self.kind == "l2":
            return standard
        weight, bias = (each.view(4, *[1] * (x.dim() - 2)) for each in (weight, bias))
        z = standard * weight + bias + (skip.where(where, 0) if self.has_skip else 0)
        activation = self.keywords.get("activation")
        return (getattr(F, activation)(z) if activation else z).where(where, 0)


def layer(x, w, b, **keywords):
    return ours.layer_norm(x, [4], w, b, axis=1, **keywords)


def rms(x, w, b, **keywords):
    return ours.rms_norm(x, [4], w, 1e-5, axis=1, bias=b, **keywords)


def l2(x, w, b, **keywords):
    return ours.normalize(x, dim=2, **keywords)


def group(x, w, b, **keywords):
    return ours.group_norm(x, 2, w, b, **keywords)


def instance(x, w, b, **keywords):
    return ours.instance_norm(x, None, None, w, b, **keywords)


def batch(x, w, b, **keywords):
    return ours.batch_norm(x, None, None, w, b, "stats" not in keywords, **keywords)


CASES = {
    "layer": Case(layer, N * 5 + T, {"where": GAPS, "activation": "gelu"}),
    "rms": Case(rms, N * 5 + T, {"where": PADDING}, "rms"),
    "l2": Case(l2, N * 4 + C, {"where": PADDING}, "l2"),
    "group": Case(group, N * 2 + C // 2, {"where": PADDING, "activation": "silu"}, has_skip=True),
    "instance": Case(instance, N * 4 + C, {"where": GAPS}, has_skip=True),
    "batch": Case(batch, C, {"where": PADDING, "activation": "relu"}),
    "packed group": Case(group, ROW * 2 + COLUMN // 2, {"segments": OFFSETS}, has_skip=True),
    "packed instance": Case(
        instance, ROW * 4 + COLUMN, {"segments": OFFSETS.int(), "where": GAPS.view(-1, 4)[:9]}
    ),
    "given instance": Case(instance, N * 4 + C, {"stats": (MEAN, MEAN + 2), "activation": "silu"}),
    "given batch": Case(batch, C, {"stats": (MEAN[0], MEAN[1] + 2), "where": GAPS}),
    "given l2": Case(l2, N * 4 + C, {"stats": (None, MEAN + 2)}, "l2"),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def within(context, function):
    def call(*arguments):
        with context():
            return function(*arguments)

    return call


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def of_a_subclass(function):
    return lambda x, *others: function(x.as_subclass(Marked), *others).as_subclass(torch.Tensor)


WAYS = {
    "kernels": lambda function: within(on_kernels, function),
    "mode": lambda function: within(PassOperators, function),
    "subclass": of_a_subclass,
    "negated": lambda function: lambda x, *others: function(torch._neg_view(-x), *others),
    "checkpoint": checkpointed,
    "checkpoint, once under a mode": lambda function: within(PassOperators, checkpointed(function)),
    "compiled": lambda function: compiled(function)[0],
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@every_case
def test_values_and_gradients_on_every_route(case):
    arguments = case.arguments()
    exact = value_and_gradients(case.theirs, arguments)
    for name, way in WAYS.items():
        assert_close({name: value_and_gradients(way(case.ours), arguments)}, {name: exact})


@every_case
def test_a_gradient_that_does_not_count_has_no_effect(case):
    arguments = case.arguments()
    dy = torch.randn_like(arguments[0]).where(case.where(), torch.nan)
    gradients = functools.partial(torch.autograd.grad, inputs=arguments, materialize_grads=True)
    exact = gradients(case.theirs(*arguments), grad_outputs=dy)
    for each in dy, dy.as_subclass(Marked), torch._neg_view(-dy):
        assert_close(gradients(case.ours(*arguments), grad_outputs=each), exact)
    both = torch.stack([dy, dy])
    (found,) = torch.autograd.grad(case.ours(*arguments), arguments[0], both, is_grads_batched=True)
    assert_close(found[1], exact[0])


@every_case
def test_higher_derivatives(case):
    def derivatives(function):
        found, results = [function(*arguments)], []
        for _ in range(3):
            loss = sum(each.sin().sum() for each in found)
            found = torch.autograd.grad(loss, arguments, create_graph=True, materialize_grads=True)
            results.append(found)
        return results

    arguments = case.arguments()
    exact = derivatives(case.theirs)
    for function in case.ours, of_a_subclass(case.ours):
        assert_close(derivatives(function), exact, rtol=1e-6, atol=1e-6)


@every_case
def test_torch_func(case):
    x, *others = (each.detach() for each in case.arguments())

    def hessian_product(function):
        slope = torch.func.grad(lambda x: function(x, *others).sin().sum())
        return torch.func.jvp(slope, (x,), (x.cos(),))

    assert_close(hessian_product(case.ours), hessian_product(case.theirs))
    found = torch.func.vmap(lambda x: case.ours(x, *others))(torch.stack([x, x.exp()]))
    assert_close(found[1], case.theirs(x.exp(), *others))


def test_vmap_over_masks_and_offsets():
    x, masks = torch.randn(9, 4), torch.rand(2, 9, 1) < 0.7
    offsets = torch.stack([OFFSETS, torch.tensor([0, 0, 5, 9, 9])])

    def call(where, segments):
        return ours.group_norm(x, 2, where=where, segments=segments)

    assert_close(torch.func.vmap(call)(masks, offsets), torch.stack([*map(call, masks, offsets)]))
    assert torch.func.vmap(call)(masks | True, offsets.flip(1)).isnan().all()


@pytest.mark.parametrize("way", ["kernels", "subclass"])
def test_a_large_mean_under_autocast_and_with_16_bits(way):
    case = CASES["group"]
    for dtype, shift in (torch.float32, 1e5), (torch.bfloat16, 3):
        x, *others = case.arguments(dtype)
        with torch.autocast("cpu"):
            y = WAYS[way](case.ours)(x + shift, *others)
        assert_close(y, case.theirs(*(e.double() for e in (x + shift, *others))).to(dtype))


def test_an_exported_program_follows_its_mask_and_offsets():
    norm, x = randomized(pynorm.torch.GroupNorm(2, 4)), torch.randn(9, 4)
    keywords = {"where": torch.ones(9, 1, dtype=torch.bool), "segments": OFFSETS}
    program = torch.export.export(norm, (x,), keywords)
    assert "pynorm" not in program.graph_module.code
    keywords = {"where": torch.rand(9, 1) < 0.7, "segments": torch.tensor([0, 0, 5, 9, 9])}
    assert_close(program.module()(x, **keywords), norm(x, **keywords))


def under_grad(function):
    """As torch.func runs it, with the buffers outside the transform."""
    return lambda x: torch.func.vjp(function, x)[0]


@pytest.mark.parametrize("way", [*map(WAYS.get, ["mode", "subclass", "compiled"]), under_grad])
@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_running_statistics_have_true_counts(kind, way):
    x, where = torch.randn(SHAPE, dtype=torch.float64), GAPS & (C > 1) & (N > 0)
    where[1, 1, 0] = where[0, 2, 0] = True  # a lone value, of a channel and of a sample
    exact = torch.full([2, 4], 2.0, dtype=torch.float64)
    for c in 2, 3:
        samples = [x[n, c][where[n, c]] for n in range(3)]
        samples = [torch.cat(samples)] if kind == "batch" else samples[1:]
        found = torch.tensor([[e.mean(), e.var()] for e in samples], dtype=torch.float64).mean(0)
        exact[:, c] = 0.9 * 2 + 0.1 * found
    function = getattr(ours, f"{kind}_norm")
    for route in lambda each: each, way:
        mean, var = (torch.full_like(exact[0], 2) for _ in range(2))
        route(lambda x: function(x, mean, var, None, None, True, where=where))(x)  # noqa: B023
        assert_close(torch.stack([mean, var]), exact)
    frozen = way(lambda x: function(x, mean, var, None, None, False, where=where))(x)
    assert_close(frozen, F.batch_norm(x, mean, var).where(where, 0))


LAYERS = {
    "LayerNorm": (5,),
    "RMSNorm": (5,),
    "GroupNorm": (2, 4),
    "InstanceNorm1d": (4, 1e-5, 0.1, True, True),
    "BatchNorm1d": (4,),
    "SyncBatchNorm": (4,),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_padded_sample_gets_the_result_that_it_has_alone(name, monkeypatch):
    norm = randomized(getattr(pynorm.torch, name)(*LAYERS[name]))
    alone, x, where = copy.deepcopy(norm), torch.randn(SHAPE), N[..., :1] == 1
    # A layer follows a forward that a tool has put on PyTorch's class, but not with a mask.
    expected = [alone.train(mode)(x[1:2]) for mode in (True, False)]
    monkeypatch.setattr(getattr(nn, name), "forward", lambda self, x: x)
    for mode, exact in zip((True, False), expected, strict=True):
        assert_close(norm.train(mode)(x, where=where), F.pad(exact, (0, 0, 0, 0, 1, 1)))
    assert_close(norm.state_dict(), alone.state_dict())


def test_packed_samples_in_layers():
    x, offsets = torch.randn(8, 4), torch.tensor([0, 4, 8])
    for kind in pynorm.torch.InstanceNorm1d, pynorm.torch.InstanceNorm3d:
        norm, theirs = (each(4, track_running_stats=True) for each in (kind, nn.InstanceNorm1d))
        for mode in True, False:
            exact = theirs.train(mode)(x.view(2, 4, 4).mT).mT.flatten(0, 1)
            assert_close(norm.train(mode)(x, segments=offsets), exact)
    weight = torch.tensor([2.0, 3.0])
    per_group, per_channel = (
        ours.group_norm(x, 2, each, segments=offsets) for each in (weight, weight[[0, 0, 1, 1]])
    )
    assert_close(per_group, per_channel)


@pytest.mark.parametrize("way", ["kernels", "mode", "compiled"])
def test_tiles_have_no_seams(way):
    norm, x = randomized(pynorm.torch.GroupNorm(2, 4)), torch.randn(SHAPE, requires_grad=True)

    def tiled(x):
        tiles = list(zip(x.split(3, 2), GAPS.split(3, 2), strict=True))
        total = sum(pynorm.torch.moments(norm, tile, where=where) for tile, where in tiles)
        return torch.cat([norm(tile, where=where, stats=total.stats) for tile, where in tiles], 2)

    assert_close(WAYS[way](tiled)(x), norm(x, where=GAPS))


def test_moments_are_those_of_the_plain_functions():
    x = torch.randn(SHAPE, requires_grad=True)
    norm = pynorm.torch.BatchNorm1d(4)
    pairs = [
        ((ours.layer_norm, [4, 5]), (pynorm.layer_norm, {"axis": (1, 2)})),
        ((ours.rms_norm, [5], None, 0.1), (pynorm.rms_norm, {"eps": 0.1})),
        ((ours.normalize,), (pynorm.l2_normalize, {"axis": 1, "eps": 1e-12, "eps_mode": "max"})),
        ((ours.group_norm, 2), (pynorm.group_norm, {"num_groups": 2})),
        ((ours.instance_norm,), (pynorm.instance_norm, {})),
        ((ours.batch_norm, None, None), (pynorm.batch_norm, {})),
        ((norm,), (pynorm.batch_norm, {})),
    ]
    for (operator, *arguments), (plain, keywords) in pairs:
        exact = pynorm.moments(plain, x.detach(), where=PADDING, **keywords)
        for context in contextlib.nullcontext, PassOperators:
            with context():
                found = pynorm.torch.moments(operator, x, *arguments, where=PADDING)
            found = pickle.loads(pickle.dumps(found))
            assert_close((found.count, (found + exact).stats), (exact.count, (exact + exact).stats))
    assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_given_statistics_are_constants():
    x, mean, rstd = (torch.rand(s, requires_grad=True) for s in (SHAPE, (3, 4), (3, 4)))
    for context in contextlib.nullcontext, PassOperators:
        with context():
            assert not ours.instance_norm(x.detach(), stats=(mean, rstd)).requires_grad


@pytest.mark.parametrize("context", [contextlib.nullcontext, pynorm.torch.recompute])
@pytest.mark.parametrize("name", ["where", "segments"])
def test_a_saved_selector_must_not_change(name, context):
    selector = {"where": torch.ones(9, 1, dtype=torch.bool), "segments": OFFSETS.clone()}[name]
    with context():
        y = ours.group_norm(torch.randn(9, 4, requires_grad=True), 2, **{name: selector})
    selector[1] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["layer", "group", "packed instance", "given batch"])
def test_recompute_keeps_the_bits_and_not_the_result(name):
    case, results = CASES[name], []
    arguments, matrix = case.arguments(torch.float32), torch.randn(case.labels.shape[-1], 2)

    def model(*arguments):
        results.append(case.ours(*arguments))
        return results[-1] @ matrix

    leaves = [*arguments, matrix.requires_grad_()]
    y = within(pynorm.torch.recompute, model)(*arguments)
    memory = weakref.ref(results.pop().untyped_storage())
    assert memory() is None
    found = value_and_gradients(lambda: y, [], leaves)
    assert_close(found, value_and_gradients(model, arguments, leaves), rtol=0, atol=0)


def test_other_lengths_and_offsets_need_no_new_graph():
    norms = nn.ModuleList([pynorm.torch.BatchNorm1d(4), pynorm.torch.InstanceNorm1d(4, 0.1, 0.1)])
    norms.append(pynorm.torch.InstanceNorm1d(4, track_running_stats=True))

    def model(x, where, segments):
        x = norms[0](x, where=where)
        return norms[1](x, segments=segments) + norms[2](x, where=where, segments=segments)

    function, graphs = compiled(model, dynamic=True)
    for offsets in [0, 3, 9], [0, 0, 1, 7, 12], [0, 2, 5], [0, 1, 2, 3, 4, 5, 6]:
        x = torch.randn(offsets[-1], 4, requires_grad=True)
        arguments = x, torch.rand(len(x), 1) < 0.8, torch.tensor(offsets)
        assert_close(*(value_and_gradients(each, arguments, [x]) for each in (function, model)))
    assert len(graphs) == 2  # forward and backward
    with pytest.raises(ValueError, match="segments"):
        function(*arguments[:2], arguments[2].flip(0))


def test_the_back_end_moves_nothing_into_a_masked_call():
    def model(x, skip, weight, bias):
        y = ours.group_norm(x + skip, 2, where=PADDING) * weight[:, None] + bias[:, None]
        return F.silu(y + skip) + (ours.layer_norm(x, [5], where=GAPS) + 1).relu()

    arguments = [torch.randn(s, requires_grad=True) for s in (SHAPE, SHAPE, 4, 4)]
    backend = Traced(aot=True)
    backend.recompute = True
    function = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(*(value_and_gradients(each, arguments) for each in (function, model)))


def test_convert_keeps_a_mask_inside_a_layer():
    class MaskedLayerNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5))

        def forward(self, x, where=None):
            return ours.layer_norm(x, [5], self.weight, where=x > 0 if where is None else where)

    model, x = nn.Sequential(MaskedLayerNorm(), nn.SiLU()), torch.randn(SHAPE)
    exact = model(x), model[0](x, GAPS)
    with pytest.warns(UserWarning, match="could take none"):
        pynorm.torch.convert(model)
    assert_close((model(x), model[0](x, GAPS)), exact)


X, ROWS = torch.ones(SHAPE), torch.ones(9, 4)


def hooked(layer):
    layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    return layer


MISTAKES = [
    ("where has dtype", lambda: ours.group_norm(X, 2, where=GAPS.float())),
    ("where must be a tensor", lambda: ours.group_norm(X, 2, where=GAPS.numpy())),
    ("where has shape", lambda: ours.group_norm(X, 2, where=PADDING[:, 0])),
    ("where has shape", lambda: ours.normalize(X, where=GAPS[None])),
    ("where is on meta", lambda: ours.layer_norm(X, [5], where=GAPS.to("meta"))),
    ("where .* p=2", lambda: ours.normalize(X, 1, where=GAPS)),
    ("where .* residual", lambda: pynorm.torch.LayerNorm(5)(X, X, where=GAPS)),
    ("dense", lambda: ours.rms_norm(X.to_sparse(), [5], where=GAPS)),
    ("normalized_shape", lambda: ours.layer_norm(X, [4], where=GAPS)),
    ("weight has shape", lambda: ours.group_norm(X, 2, torch.ones(1), where=GAPS)),
    ("running_mean", lambda: ours.batch_norm(X, None, None, where=GAPS)),
    ("segments has dtype", lambda: ours.group_norm(ROWS, 2, segments=OFFSETS.float())),
    ("segments need", lambda: ours.group_norm(X, 2, segments=OFFSETS)),
    ("segments need", lambda: pynorm.torch.InstanceNorm1d(3)(ROWS, segments=OFFSETS)),
    ("segments", lambda: ours.group_norm(ROWS, 2, segments=OFFSETS[:-1])),
    ("segments", lambda: ours.instance_norm(ROWS, segments=OFFSETS[[0, 3, 1, 4]])),
    ("needs segments", lambda: ours.instance_norm(ROWS, where=True)),
    ("stats.mean has shape", lambda: ours.instance_norm(X, stats=(MEAN.T, MEAN))),
    ("stats.mean must be", lambda: ours.instance_norm(X, stats=(None, MEAN))),
    ("stats.mean was given", lambda: ours.rms_norm(X, [5], stats=(MEAN, MEAN))),
    ("stats must be", lambda: ours.instance_norm(X, stats=MEAN[:2])),
    ("stats .* evaluation", lambda: pynorm.torch.BatchNorm1d(4)(X, stats=(MEAN[0], MEAN[0]))),
    ("operator must be", lambda: pynorm.torch.moments(nn.GroupNorm(2, 4), X)),
    ("pre-hook", lambda: pynorm.torch.moments(hooked(pynorm.torch.GroupNorm(2, 4)), X)),
    ("mask as where=", lambda: pynorm.torch.LayerNorm(5)(X, PADDING)),
]


@pytest.mark.parametrize("context", [contextlib.nullcontext, PassOperators])
def test_errors_name_the_argument(context):
    for message, call in MISTAKES:
        with context(), pytest.raises((TypeError, ValueError), match=message):
            call()
