"""Under torch.compile, which calls take the kernels, and that the others are right as a formula."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from pynorm.torch import functional as ours
from pynorm.torch._norm import Norm
from pynorm.torch._routes._cost import why_traced

from .support import CALLS, compiled, value_and_gradients

ROWS, ACROSS = Norm("layer", 1e-5, [3]), Norm("layer", 1e-5, [1])
GROUP, BATCH = Norm("group", 1e-5), Norm("batch", 1e-5)
# The call, and the powers of two from which it takes the kernels: as PyTorch's in training and in
# inference, and as ours in both.
RULE = {
    "rows": (ROWS, {}, [22, 24, 19, 21]),
    "rows, no weight": (ROWS, {"weight": None}, [22, 24, 22, 24]),
    "residual": (ROWS, {"operands": {"residual": None}}, [20, 22, 17, 19]),
    "outer axis": (ACROSS, {}, [20, 20, 17, 17]),
    "rows, SiLU": (ROWS._replace(activation="silu"), {}, [18, 18, 15, 15]),
    "rows, SiLU, no weight": (ROWS._replace(activation="silu"), {"weight": None}, [22, 18, 22, 18]),
    "rows, ReLU": (ROWS._replace(activation="relu"), {}, [22, 24, 19, 21]),
    "outer axis, SiLU": (ACROSS._replace(activation="silu"), {}, [20, 18, 17, 15]),
    "group": (GROUP, {}, [20, 20, 17, 17]),
    "group, channels last": (GROUP, {"memory_format": torch.channels_last}, [18, 18, 15, 15]),
    "batch": (BATCH, {}, [20] * 4),
    "frozen": (BATCH._replace(training=False), {}, [None] * 4),
    "16-bit total": (ROWS, {"operands": {"residual": None}, "dtype": torch.half}, [20, 22, 9, 9]),
    "GPU, rows": (ROWS, {"device": "cuda"}, [None, None, 21, 21]),
    "GPU, group": (GROUP, {"device": "cuda"}, [24, 24, 21, 21]),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("norm", "options", "expected"), RULE.values(), ids=RULE)
def test_the_sizes_in_the_manual(norm, options, expected):
    options = {"weight": torch.ones(8), "operands": {}} | options
    given = options.pop("weight"), options.pop("operands")
    with FakeTensorMode():
        inputs = {n: torch.empty(2 ** (n - 9), 8, 8, 8, **options) for n in range(9, 28)}
    found = [
        next((n for n, x in inputs.items() if not why_traced(norm, x, *given, grad, is_ours)), None)
        for is_ours in (False, True)
        for grad in (True, False)
    ]
    assert found == expected


@pytest.mark.parametrize(("sizes", "on_kernels"), [((256, 2), True), ((2, 256), False)])
def test_a_dynamic_size_counts_as_the_first_and_adds_no_graph(sizes, on_kernels):
    function, graphs = compiled(lambda x: ours.group_norm(x, 2))
    for samples in sizes:
        x = torch.randn(samples, 8, 64)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(function(x), ours.group_norm(x, 2))
    assert ["pynorm" in code for code in graphs] == [on_kernels]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_small_calls_are_traced_and_stay_right(call):
    arguments, (function, graphs) = call.arguments(), compiled(call.ours)
    assert_close(*(value_and_gradients(f, arguments) for f in (function, call.theirs)))
    assert len(graphs) == 2
    assert not any("pynorm" in code or "_norm." in code for code in graphs)
