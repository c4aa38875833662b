import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pynorm.torch import functional as ours
from pynorm.torch._norm import Norm
from pynorm.torch._routes._operators import flatten, norm_operator

from .support import PassOperators, compiled, on_kernels

LIMITS = {torch.int8: 127, torch.float8_e4m3fn: 448}
WAYS = {"kernels": on_kernels, "pytorch": PassOperators}
either_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
SCALINGS = {
    "rows": {},
    "blocks": {"block": 4},
    "number": {"scale": 2**-7},
    "tensor": {"scale": torch.tensor([2**-7])},
}


@either_way
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_q_is_the_nearest_value_to_the_scaled_norm(way, kind, dtype, scaling):
    x, residual = torch.randn(3, 5, 12).bfloat16(), torch.randn(3, 5, 12)
    weight, bias = torch.randn(2, 12)
    keywords = {"residual": residual, "total_dtype": "float32", "weight_offset": 1.0, **scaling}
    with way():
        q, scale, total = getattr(ours, f"quantized_{kind}_norm")(
            x, [12], weight, bias=bias, eps=1e-3, dtype=dtype, **keywords
        )
    assert_close(total, x + residual, rtol=0, atol=0)

    y = getattr(F, f"{kind}_norm")(total.double(), [12], eps=1e-3) * (weight + 1) + bias
    blocks, limit = y.unflatten(-1, (-1, scaling.get("block", 12))), LIMITS[dtype]
    if "scale" in scaling:
        assert scale is scaling["scale"]
    else:
        assert_close(scale, (blocks.abs().amax(-1) / limit).float())
    exact = (blocks / torch.as_tensor(scale)[..., None]).clamp(-limit, limit).flatten(-2)
    nearest = (exact.round() if dtype is torch.int8 else exact).to(dtype).double()
    assert q.dtype is dtype
    assert ((q.double() - exact).abs() <= (nearest - exact).abs() + 1e-5 * limit).all()


@either_way
def test_rows_of_zeros_and_with_a_nan(way):
    x = torch.tensor([[0.0, 0.0], [1.0, torch.nan], [3.0, -3.0]])
    with way():
        q, scale = ours.quantized_rms_norm(x, [2], dtype="int8")
    assert q.tolist() == [[0, 0], [0, 0], [127, -127]]
    exact = torch.tensor([[torch.finfo().tiny], [torch.nan], [1 / 127]])
    assert_close(scale, exact, rtol=1e-6, atol=0, equal_nan=True)


REFUSED = {
    "dtype must be one of .*'int8'": {"dtype": torch.float16},
    "block must divide": {"block": 5},
    "block cannot be given with scale": {"block": 4, "scale": 1.0},
    "scale must be one value": {"scale": torch.ones(3, 1)},
    "scale must be positive": {"scale": 0.0},
    "weight has shape": {"weight": torch.ones(5)},
    "weight requires grad": {"weight": torch.ones(12, requires_grad=True)},
    "residual has shape": {"residual": torch.ones(12)},
    "normalized_shape must hold": {"normalized_shape": [3, 12]},
}


@pytest.mark.parametrize("way", [contextlib.nullcontext, PassOperators], ids=list(WAYS))
@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_argument_is_named(way, message):
    keywords = {"normalized_shape": [12], "dtype": torch.int8} | REFUSED[message]
    with pytest.raises(ValueError, match=f"^{message}"), way():
        ours.quantized_rms_norm(torch.ones(3, 12), **keywords)


@pytest.mark.parametrize(("scale", "block"), [(None, 4), (torch.tensor([0.1]), None)])
def test_opcheck(scale, block):
    x, residual = torch.randn(2, 5, 3, 12).transpose(1, 2)
    norm = Norm("layer", 1e-5, [-1], activation="leaky_relu", dtype=torch.int8, quantizes=True)
    norm = norm._replace(total_dtype=torch.float64, block=block)
    operands = {"residual": residual, "fixed_scale": scale}
    torch.library.opcheck(norm_operator, flatten(norm, x, None, None, operands, False))


@pytest.mark.parametrize(("rows", "has_operator"), [(2, False), (4, True)])
@pytest.mark.parametrize("scaling", [{"block": 128}, {"scale": 0.05}], ids=["blocks", "number"])
def test_compiled(rows, has_operator, scaling, monkeypatch):
    monkeypatch.setattr("pynorm.torch._routes._cost._LEAST_ON_A_CPU", 256)

    def function(x):
        return ours.quantized_layer_norm(x, [256], dtype=torch.int8, residual=x, **scaling)

    torch.compiler.reset()
    x, (traced, graphs) = torch.randn(rows, 256) + 1e6, compiled(function)
    (q, *others), (exact_q, *exact) = traced(x), function(x)
    assert ("pynorm" in graphs[0]) == has_operator
    assert_close(q, exact_q, rtol=0, atol=0 if has_operator else 1)
    assert_close(others, exact)
