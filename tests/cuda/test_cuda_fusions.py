"""What the fused CUDA kernels promise beyond their bounds, for every size of team."""

import emulator
import numpy as np
import pytest
from cuda_tiers import FUSED_TEAMS, MANY_SETS, QUANTIZED
from support.backends import CUDA_BACKENDS, EmulatedBackend
from support.cases import LAYOUTS, Case, bits, run

import pynorm

on_cuda = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
CASES = [case for case, *_ in FUSED_TEAMS]
WITH_OTHER = [case for case in CASES if case.operator == "gated_rms_norm" or case.extras]


def placed(backend, arguments):
    return {k: backend.upload(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


@on_cuda
@pytest.mark.parametrize("case", WITH_OTHER, ids=str)
def test_the_gradient_of_a_gate_or_skip_alone_and_in_its_place(backend, case):
    operator, arguments, dy, _ = case.build()
    name = "gate" if "gate" in arguments else "skip"
    arrays, dy = placed(backend, arguments), backend.upload(dy)
    _, pullback = pynorm.vjp(getattr(pynorm, operator), **arrays)
    together = pullback(dy)
    needs = [field == f"d{name}" for field in together._fields]
    pullback(dy, needs=needs, out=tuple(arrays[name] if need else None for need in needs))
    assert bits(backend.download(arrays[name])) == bits(backend.download(together[-1]))


@on_cuda
@pytest.mark.parametrize("case", [*WITH_OTHER[1::2], CASES[3], MANY_SETS[2]], ids=str)
def test_every_gradient_accumulates(backend, case):
    """Twice a float32 value is exact."""
    operator, arguments, dy, _ = case.but(dtype="float32", other_dtype="float32").build()
    _, pullback = pynorm.vjp(getattr(pynorm, operator), **placed(backend, arguments))
    gradients = pullback(backend.upload(dy))
    once = [backend.download(each) for each in gradients]
    pullback(backend.upload(dy), out=tuple(gradients), accumulate=True)
    for gradient, first in zip(gradients, once, strict=True):
        np.testing.assert_allclose(backend.download(gradient), 2 * first, rtol=2e-7)


@on_cuda
@pytest.mark.parametrize(("shape", "axis"), [((9, 512), 1), ((1, 70000), 1), ((40, 72), 0)])
def test_the_copy_of_dx_lacks_what_dx_held(backend, shape, axis):
    _, arguments, dy, dtotal = Case("add_rms_norm", shape, options={"axis": axis}).build()
    x, weight, dy, dtotal = map(backend.upload, (arguments["x"], arguments["weight"], dy, dtotal))
    _, stats = pynorm.rms_norm(x, weight, axis=axis, return_stats=True)

    def backward(out, accumulate):
        needs, norm = (True, False, False), pynorm._core.norm("rms", 1e-6, axis=axis)
        dx, _, _, copy = norm.backward(
            dy, x, stats, needs, out, accumulate, weight, dtotal=dtotal, copy_dtype="bfloat16"
        )
        return backend.download(dx), backend.download(copy)

    dx, _ = backward(None, False)
    summed, copy = backward((backend.upload(np.ones(shape, "f4")), None, None), True)
    assert bits(summed) == bits(dx + 1) and bits(copy) == bits(dx.astype("bfloat16"))


@on_cuda
@pytest.mark.parametrize("case", [CASES[0], CASES[1], CASES[2], QUANTIZED[2]], ids=str)
def test_alignment_changes_no_bit_of_a_fused_row(backend, case):
    operator, arguments, dy, dtotal = case.build()
    expected = run(backend, operator, arguments, dy, dtotal)
    shifted = {k: LAYOUTS["one_in"](v) for k, v in arguments.items() if isinstance(v, np.ndarray)}
    results = run(backend, operator, arguments | shifted, dy, dtotal)
    assert [name for name in results if bits(results[name]) != bits(expected[name])] == []


@on_cuda
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_misaligned_results_leave_their_neighbours_alone(backend, dtype):
    x = backend.upload(Case("rms_norm", (17, 24), "float16").build()[1]["x"])
    expected = np.full((17, 27), 7, dtype)
    wider = backend.upload(expected.copy())
    if dtype == "int8":
        y, _ = pynorm.quantized_rms_norm(x, dtype=dtype)
        pynorm.quantized_rms_norm(x, dtype=dtype, out=(wider[:, 1:25], None))
    else:
        y = pynorm.rms_norm(x, dtype=dtype)
        pynorm.rms_norm(x, dtype=dtype, out=wider[:, 1:25])
    expected[:, 1:25] = backend.download(y)
    assert bits(backend.download(wider)) == bits(expected)


@on_cuda
def test_a_nan_reaches_the_scale_from_another_block_of_threads(backend):
    x = np.ones((2, 64000), "f4")
    weight = np.ones_like(x)
    weight[0, -1] = np.nan
    _, scale = pynorm.quantized_rms_norm(*map(backend.upload, (x, weight)), dtype="int8", eps=0)
    np.testing.assert_allclose(backend.download(scale), [[np.nan], [1 / 127]], rtol=2e-6)


def passes(backend, case):
    """The kernels that read x, forward and backward."""
    with emulator.launches() as launches:
        run(backend, *case.build())
    return [each.kernel for each in launches if not each.kernel.startswith(("merge", "fill"))]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "count"),
    [
        (CASES[0].but(parameter_layout="cut_rows"), 2),
        (CASES[1], 2),
        (Case("gated_rms_norm", (8, 2048), "bfloat16", other_layout="cut_rows"), 2),
        (Case("layer_norm", (4, 768), options={"dtype": "bfloat16"}), 2),
        (Case("batch_norm", (8, 16, 8, 8), extras=("skip",), options={"activation": "gelu"}), 2),
        *((case, 1) for case in QUANTIZED[:5]),
        *((case, 3) for case in QUANTIZED[5:]),
    ],
    ids=str,
)
def test_a_fused_form_moves_packs_in_few_passes_on_an_h100(case, count):
    with EmulatedBackend(emulator.H100).active() as backend:
        kernels = passes(backend, case)
    assert len(kernels) == count and all("FusedPacks" in kernel for kernel in kernels)
