import numpy as np
import pytest
from support.backends import CPU_BACKENDS
from support.cases import DTYPES, LAYOUTS, Case, bits, run, verify
from support.fused_cases import FUSED_REGIME_CASES
from support.statistics_cases import STATISTICS_REGIME_CASES
from support.table import REGIME_CASES

import pynorm
from pynorm._ops._vjp import backward_arguments


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize(
    "case", REGIME_CASES + FUSED_REGIME_CASES + STATISTICS_REGIME_CASES, ids=str
)
def test_same_bits_on_any_number_of_threads(backend, set_threads, case):
    call = case.build()
    outcomes = []
    for threads in 1, 2, 3, 7:
        set_threads(threads)
        outcomes.append({name: bits(result) for name, result in run(backend, *call).items()})
        assert [name for name in outcomes[0] if outcomes[0][name] != outcomes[-1][name]] == []


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (2000, 50)),
        Case("rms_norm", (90, 1700), "bfloat16"),
        Case("group_norm", (9, 60, 14, 14), options={"num_groups": 10, "activation": "relu"}),
        Case("instance_norm", (9, 300, 7, 7)),
    ],
    ids=str,
)
def test_a_huge_value_midway_through_the_batches(backend, set_threads, case):
    """Batches stop before it and separate steps go on, though dx has overwritten some of dy."""
    operator, arguments, dy, _ = case.build()
    x = arguments["x"]
    x.flat[[x.size // 7, x.size // 2 + x.size // 11]] = 1e25
    set_threads(1)
    expected = verify(backend, operator, arguments, dy)
    for threads in 1, 3, 64:  # so many share each step, and take no batches
        set_threads(threads)
        y, given = x.copy(), dy.copy()
        _, stats = getattr(pynorm, operator)(**arguments | {"x": y}, out=y, return_stats=True)
        backward = getattr(pynorm, f"{operator}_backward")
        found = backward(given, x, stats, **backward_arguments(arguments), out=(given, None, None))
        for name, result in {"y": y, **found._asdict()}.items():
            assert result is None or bits(result) == bits(expected[name]), name


@pytest.mark.parametrize("operator", ["gated_rms_norm", "add_layer_norm"])
def test_narrow_columns_that_every_sample_shares(backend, set_threads, operator):
    """All tiles of the gate or dtotal start at one address, and the last has fewer samples."""
    case = Case(operator, (101, 40, 3), "float64", options={"axis": 1}, other_layout="broadcast")
    set_threads(3)
    for seed in range(4):  # which thread takes a tile is a matter of timing
        verify(backend, *case.but(seed=seed).build())


@pytest.mark.parametrize("operator", [pynorm.layer_norm, pynorm.rms_norm, pynorm.l2_normalize])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(700, 3), (1000, 77), (300, 128), (7, 9001)])
def test_a_row_depends_on_nothing_else(backend, operator, dtype, rows, width):
    x = Case("layer_norm", (rows, width), dtype).build()[1]["x"]
    x[::3] += 50  # neighbours that need a second pass, and one that needs a wider type
    x[5] *= 100 if dtype == "float16" else 1e30

    def normalized(part):
        return bits(backend.download(operator(backend.upload(part))))

    whole = normalized(x)
    for size in 1, 255:
        assert b"".join(normalized(x[i : i + size]) for i in range(0, rows, size)) == whole
    for layout in "one_in", "cut_rows":
        assert normalized(LAYOUTS[layout](x)) == whole


@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", ()).varying(0, 1),
        Case("add_rms_norm", (), "bfloat16", options={"total_dtype": "float32"}),
        *(Case("gated_rms_norm", (), options={"gate_first": first}) for first in (False, True)),
        Case("quantized_layer_norm", (), options={"dtype": "int8"}),
        Case("layer_norm", (), where_axes=(0, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(40, 5), (90, 77), (40, 128), (5, 9001)], ids=str)
def test_a_fused_row_depends_on_nothing_else(backend, case, shape):
    operator, arguments, _, _ = case.but(shape=shape).build()
    arguments["x"][::3] += 50
    arguments["x"][2] *= 1e30

    def normalized(rows, layout="c"):
        part = {
            name: backend.upload(LAYOUTS[layout](value[rows] if value.ndim == 2 else value))
            for name, value in arguments.items()
            if isinstance(value, np.ndarray)
        }
        y = getattr(pynorm, operator)(**arguments | part, return_stats=True)[0]
        return bits(backend.download(y))

    whole = normalized(slice(None))
    assert b"".join(normalized(slice(i, i + 1)) for i in range(shape[0])) == whole
    for layout in "one_in", "cut_rows":
        assert normalized(slice(None), layout) == whole
