"""Arrays that are written past the cache, and ones with more than 2^31 elements."""

import numpy as np
import pytest
from support.backends import BACKENDS, CPU_BACKENDS
from support.cases import Case, verify

import pynorm
from pynorm._verify import _accuracy

# The arrays of a call pass 24 MiB together, which is large whatever the machine's cache.
STREAMED = [
    Case("layer_norm", (780, 4096)),
    Case("layer_norm", (800, 4001)),
    Case("add_layer_norm", (43000, 99), "float16"),
    Case("add_rms_norm", (6, 150, 2501), options={"axis": 1}),
    Case("add_layer_norm", (2100, 8, 129), options={"axis": 1}),
    Case("add_layer_norm", (900, 600, 3), options={"axis": 1}),
    Case("l2_normalize", (2, 800001), "float64"),
    Case("group_norm", (38, 10, 17001), "bfloat16", options={"num_groups": 5}),
    Case("batch_norm", (162, 400, 7, 7)),
    Case("batch_norm", (1050001, 3)),
]
FUSED_STREAMED = [
    Case("gated_rms_norm", (530, 4001), options={"dtype": "float64"}),
    Case("quantized_rms_norm", (500, 4001), extras=("residual",), options={"dtype": "int8"}),
    Case("batch_norm", (110, 400, 7, 7), extras=("skip",), options={"activation": "relu"}),
]


# The emulator has no cache, and the table's cases already reach each of its kernels.
@pytest.mark.parametrize("backend", [b for b in BACKENDS if b.id != "emulated"], indirect=True)
@pytest.mark.parametrize("case", STREAMED, ids=str)
def test_streamed_outputs(backend, set_threads, case):
    set_threads(2)  # more threads have more cache, and would not stream
    verify(backend, *case.build())


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("case", FUSED_STREAMED, ids=str)
def test_streamed_outputs_of_the_fused_forms(backend, set_threads, case):
    set_threads(2)
    verify(backend, *case.build())


@pytest.mark.huge
@pytest.mark.parametrize(
    ("operator", "shape", "options"),
    [
        ("layer_norm", (4194305, 512), {}),
        ("rms_norm", (4194305, 512), {"axis": 0}),
        ("layer_norm", (1, 4194305 * 512), {}),
        ("instance_norm", (1, 4194305, 512), {}),
        ("batch_norm", (4194305, 512), {"training": True}),
    ],
)
def test_offsets_past_32_bits(operator, shape, options):
    """Five rows repeat, so the five alone have the same statistics and results."""
    rows = np.random.default_rng(0).normal(size=(2, 5, 512)).astype("f2")
    x, dy = (np.tile(each, (4194305 // 5, 1)).reshape(shape) for each in rows)
    small = [5 if n == 4194305 else min(n, 5 * 512) for n in shape]
    arguments = {"x": rows[0].reshape(small), **options}
    y, pullback = pynorm.vjp(getattr(pynorm, operator), x, **options)
    results = {"y": y, "dx": pullback(dy, out=(dy, None, None)).dx}
    last = {name: result.reshape(-1)[-5 * 512 :].reshape(small) for name, result in results.items()}
    found = _accuracy.judge(operator, arguments, rows[1].reshape(small), None, last)
    assert all(error <= bound for error, bound in found.values()), found
