"""What the back end finds and absorbs, and what only looks like it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .fusing import Model, Traced, fused
from .support import randomized

ROWS, IMAGES = (3, 5, 8), (3, 8, 5, 4)
HALF = torch.bfloat16


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-3)


def llama(m, x):
    return m.w.to(x.dtype) * rms(x.to(torch.float32)).to(x.dtype)


def t5(m, x):
    return m.w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-3))


def gemma(m, x):
    wide = x.float()
    y = wide * torch.pow((wide * wide).mean(-1, keepdim=True) + 1e-3, -0.5)
    return (y * (1.0 + m.w.float())).type_as(x)


def cohere(m, x):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return m.w * ((x - mean) * torch.rsqrt(variance + 1e-3))


def convnext(m, x):
    u = x.mean(1, keepdim=True)
    y = (x - u) / torch.sqrt((x - u).square().mean(1, keepdim=True) + 1e-3)
    return m.w[:, None, None] * y + m.b[:, None, None]


def timm(m, x):
    s, u = torch.var_mean(x, dim=1, unbiased=False, keepdim=True)
    return (x - u) * (1 / torch.sqrt(s + 1e-3)) * m.w.view(1, -1, 1, 1) + m.b.view(1, -1, 1, 1)


def with_variance(x, **options):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True, **options) + 1e-3).rsqrt()


def pre_norm(m, x, r):
    total = x + r
    return m.rms(total), total


def modulated(norm):
    def function(m, x, embedding):
        shift, scale, _ = embedding.chunk(3, dim=1)
        return norm(m, x) * (1 + scale[:, None]) + shift[:, None]

    return function


def modulated_images(m, x, embedding):
    scale, shift = embedding[:, :, None, None].chunk(2, dim=1)
    return F.silu(m.group(x) * (1 + scale) + shift)


def wan(m, x):
    return F.silu(F.normalize(x, dim=1) * 8**0.5 * m.w[:, None, None] + 0.0)


def ltx(m, x, embedding):
    scale, shift = embedding.chunk(2, dim=1)
    return F.silu(rms(x.movedim(1, -1)).movedim(-1, 1) * (1 + scale) + shift)


def swish(m, x):
    y = m.group(x)
    y *= torch.sigmoid(y)
    return y


def bottleneck(m, x, identity):
    out = m.batch(x)
    out += identity
    return F.relu(out, inplace=True)


def statements(m, x, identity):
    out = m.batch(x)
    out.add_(identity)
    torch.relu_(out)
    return out


def model_of(function):
    layers = {
        "layer": nn.LayerNorm(8),
        "rms": nn.RMSNorm(8),
        "group": nn.GroupNorm(2, 8),
        "instance": nn.InstanceNorm2d(8, affine=True),
        "batch": nn.BatchNorm2d(8),
        "second": nn.BatchNorm2d(8, momentum=0.3),
        "linear": nn.Linear(8, 8),
    }
    return randomized(Model(function, w=torch.ones(8), b=torch.ones(8), **layers))


def found_in(function, *shapes, dtype=torch.float32):
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    return fused(model_of(function), inputs, tolerance=3e-2 if dtype is HALF else 2e-5)


PATTERNS = {
    "cohere": (cohere, [ROWS], "layer + weight"),
    "convnext": (convnext, [IMAGES], "layer + weight + bias"),
    "timm": (timm, [IMAGES], "layer + weight + bias"),
    "variance": (lambda m, x: with_variance(x, correction=0), [ROWS], "layer"),
    "two axes": (lambda m, x, w: rms(x, (1, 2)) * w, [ROWS, (5, 8)], "rms + weight"),
    "l2": (lambda m, x: F.normalize(x) * 3, [IMAGES], "l2"),
    "l2, weight": (lambda m, x: F.normalize(x) * m.w[:, None, None], [IMAGES], "rms + weight"),
    "l2, constant, weight": (
        lambda m, x: F.silu(-3 * F.normalize(x, dim=-1) * (1 + m.w) + m.b),
        [ROWS],
        "rms + weight + bias + silu",
    ),
    "l2, weight, constant": (
        lambda m, x: F.silu(F.normalize(x, dim=-1) * m.w * 8**0.5),
        [ROWS],
        "rms + weight + silu",
    ),
    "l2, constant, modulation": (
        modulated(lambda m, x: F.normalize(x, dim=-1) * 0.7 * m.w),
        [ROWS, (3, 24)],
        "rms + weight + modulation",
    ),
    "l2, a large eps": (lambda m, x: F.normalize(x, dim=-1, eps=3.0) * m.w, [ROWS], "l2"),
    "pre-norm": (pre_norm, [ROWS, ROWS], "rms + residual"),
    "post-norm": (
        lambda m, x: m.layer(F.dropout(m.linear(x), 0.0) + x),
        [ROWS],
        "layer + residual",
    ),
    "AdaLN": (modulated(lambda m, x: F.layer_norm(x, [8])), [ROWS, (3, 24)], "layer + modulation"),
    "AdaLN, affine": (modulated(lambda m, x: m.layer(x)), [ROWS, (3, 24)], "layer + modulation"),
    "AdaRMS": (modulated(gemma), [ROWS, (3, 24)], "rms + weight + modulation"),
    "per token": (lambda m, x, a, b: rms(x) * (1 + a) + b, [ROWS] * 3, "rms + modulation"),
    "per head": (lambda m, x, w: w * rms(x), [ROWS, (5, 8)], "rms + modulation"),
    "gate after": (lambda m, x, g: m.rms(x) * F.silu(g[..., 8:]), [ROWS, (3, 5, 16)], "rms + gate"),
    "gate first": (lambda m, x, g: rms(g.sigmoid() * x) * m.w, [ROWS] * 2, "rms + gate + weight"),
    "modulated group": (modulated_images, [IMAGES, (3, 16)], "group + modulation + silu"),
    "swish": (swish, [IMAGES], "group + silu"),
    "gelu": (lambda m, x: F.gelu(m.instance(x)), [IMAGES], "instance + gelu"),
    "bottleneck": (bottleneck, [IMAGES] * 2, "batch + skip + relu"),
    "statements": (statements, [IMAGES] * 2, "batch + skip + relu"),
    "permuted": (lambda m, x: m.layer(x.permute(0, 2, 3, 1)).view(-1, 8), [IMAGES], "layer"),
    "a skip that is expanded": (
        lambda m, x, r: (m.batch(x) + r.expand_as(x)).relu(),
        [IMAGES, (3, 8, 5, 1)],
        "batch + skip + relu",
    ),
    "leaky": (lambda m, x: F.leaky_relu(m.layer(x), 0.2), [ROWS], "layer + leaky_relu"),
    "idle dropout": (lambda m, x: F.dropout(m.group(x), 0.0).relu(), [IMAGES], "group + relu"),
    "LTX": (ltx, [IMAGES, (3, 16, 1, 1)], "rms + modulation + silu"),
    "permuted, leaky": (
        lambda m, x: F.leaky_relu(m.layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)),
        [IMAGES],
        "layer + leaky_relu",
    ),
    "Wan": (wan, [IMAGES], "rms + weight + silu"),
    "batch norm, offset": (
        lambda m, x: F.batch_norm(x, None, None, training=True) * (1 + m.w[:, None, None]),
        [IMAGES],
        "batch + weight",
    ),
    # Neighbours that must stay outside.
    "a sum that broadcasts": (pre_norm, [ROWS, (5, 8)], "rms"),
    "a scaled sum": (lambda m, x, r: m.rms(torch.add(x, r, alpha=2)), [ROWS] * 2, "rms"),
    "a sum of other layouts": (lambda m, x, r: m.rms(x + r.mT), [ROWS, (3, 8, 5)], "rms"),
    "a sum afterwards": (lambda m, x, r: m.rms(x) + r, [ROWS] * 2, "rms"),
    "a mask": (lambda m, x, mask: rms(x) * mask, [ROWS, (3, 5, 1)], "rms"),
    "a factor along another axis": (lambda m, x: rms(x, 1) * m.w, [(2, 8, 8)], "rms"),
    "a factor that enlarges": (lambda m, x, w: rms(x) * w, [(1, 8), (5, 8)], "rms"),
    "batch norm per sample": (lambda m, x, s: m.batch(x) * s, [IMAGES, (3, 8, 1, 1)], "batch"),
    "a skip too late": (lambda m, x, r: m.batch(x).relu() + r, [IMAGES] * 2, "batch + relu"),
    "a bias and a gate": (lambda m, x, g: (m.rms(x) + m.b) * F.silu(g), [ROWS] * 2, "rms + bias"),
    "float64 afterwards": (lambda m, x: m.layer(x).double(), [ROWS], "layer"),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), PATTERNS.values(), ids=PATTERNS)
def test_patterns(function, shapes, expected):
    assert found_in(function, *shapes) == [expected]


def wide_stream(m, x, r):
    total = r.float().exp() + x
    return llama(m, total).to(HALF), total


CASTS = {
    "llama": (llama, [ROWS], "rms + cast + weight"),
    "t5": (t5, [ROWS], "rms + weight"),
    "gemma": (gemma, [ROWS], "rms + cast + weight"),
    "llama's block": (
        lambda m, x, r: llama(m, x + r),
        [ROWS] * 2,
        "rms + cast + residual + weight",
    ),
    "float32 stream": (wide_stream, [ROWS] * 2, "rms + residual + weight + cast"),
    "widened terms": (
        lambda m, x, r: m.rms(r.float().exp() + x.float()),
        [ROWS] * 2,
        "rms + residual + cast",
    ),
    "gated": (
        lambda m, x, g: (llama(m, x) * F.silu(g.float())).to(HALF),
        [ROWS] * 2,
        "rms + cast + weight + gate",
    ),
    "group": (lambda m, x: F.silu(m.group(x.float()).type(HALF)), [IMAGES], "group + cast + silu"),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), CASTS.values(), ids=CASTS)
def test_casts(function, shapes, expected):
    assert found_in(function, *shapes, dtype=HALF) == [expected]


def test_an_input_is_still_rounded():
    function = lambda m, x: m.layer(x.to(torch.float16).float())  # noqa: E731
    assert found_in(function, ROWS) == ["layer + cast"]


def test_the_cast_that_autocast_hides_in_the_next_layer():
    def function(m, x):
        with torch.autocast("cpu", HALF):
            total = x + m.linear(m.layer(x))
            y = m.rms(total)
            return m.linear(y), y

    inputs = [torch.randn(ROWS)]
    assert fused(model_of(function), inputs, tolerance=3e-2) == ["layer + cast", "rms + residual"]


def test_a_move_to_another_device_stays():
    model, backend = model_of(lambda m, x: m.layer(x).to("meta")), Traced()
    assert torch.compile(model, backend=backend)(torch.randn(ROWS)).is_meta
    assert backend.fusions[0].absorbed == ()


def test_a_factor_that_is_cast_to_an_integer_is_no_norm():
    function = lambda m, x: x * (x.square().mean(-1, True) + 1e-3).rsqrt().int()  # noqa: E731
    assert all(each.startswith("left") for each in found_in(function, ROWS))


@torch.library.custom_op("user::linear", mutates_args=())
def users_linear(x: torch.Tensor) -> torch.Tensor:
    return (x - x.to(HALF)).mul(100).to(HALF)


def test_an_operator_is_not_known_by_its_name():
    users_linear.register_fake(lambda x: x.to(HALF))
    with torch.no_grad():
        model = model_of(lambda m, x: torch.ops.user.linear(m.rms(x)))
        assert fused(model, [torch.randn(ROWS)], tolerance=1e-2) == ["rms"]


def test_one_channel_keeps_the_strides_by_which_a_convolution_chooses_its_layout():
    def function(m, x):
        return m.convolution(F.instance_norm(x.permute(0, 3, 1, 2))).view(2, -1)

    model = Model(function, convolution=nn.Conv2d(1, 4, 3))
    assert fused(model, [torch.randn(2, 8, 8, 1)], backend=Traced(aot=True)) == ["instance"]


def test_the_later_of_two_norms_takes_their_sum():
    function = lambda m, x, r: torch.relu(m.batch(x) + m.second(r))  # noqa: E731
    assert found_in(function, IMAGES, IMAGES) == ["batch", "batch + skip + relu"]


LOOK_ALIKES = {
    "unbiased variance": lambda m, x: with_variance(x),
    "another's mean square": lambda m, x: x * (x.cos().square().mean(-1, keepdim=True) + 1).rsqrt(),
    "fourth powers": lambda m, x: x * (x.pow(4).mean(-1, keepdim=True) + 1).rsqrt(),
    "a dropped axis": lambda m, x: x * (x.square().mean(-1) + 1).rsqrt(),
    "eps outside": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1),
    "two axes": lambda m, x: (x - x.mean(0, True)) / (x.var(1, False, True) + 1).sqrt(),
    "l1": lambda m, x: F.normalize(x, p=1),
}


@pytest.mark.parametrize("function", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_are_not_taken(function):
    assert found_in(function, (8, 8)) == []
