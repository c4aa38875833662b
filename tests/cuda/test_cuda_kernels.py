"""Every kernel and tier of the CUDA back end, emulated and on a card."""

import contextlib
import os
import re
import subprocess
import sys

import emulator
import numpy as np
import pytest
from cuda_tiers import ACCESSES, FUSED_TEAMS, MANY_ROWS, TEAMS, TIERS, TUNED
from support.backends import CUDA_BACKENDS, EmulatedBackend
from support.cases import LAYOUTS, Case, bits, run, verify

import pynorm
from pynorm._binding._device import cuda_module

on_cuda = pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)


@on_cuda
@pytest.mark.parametrize("case", TIERS, ids=str)
def test_tier_is_within_bounds_and_repeats_its_bits(backend, case):
    call = case.build()
    first, second = verify(backend, *call), run(backend, *call)
    assert [name for name in first if bits(first[name]) != bits(second[name])] == []


@on_cuda
@pytest.mark.parametrize("case", [case for case, team, _ in TEAMS if team == "split"], ids=str)
def test_split_teams_work_in_place_and_without_statistics(backend, case):
    operator, arguments, dy, _ = case.build()
    expected = run(backend, operator, arguments, dy)
    placed = {
        k: backend.upload(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    out = (placed["residual"], placed["x"]) if "residual" in placed else placed["x"]
    getattr(pynorm, operator)(**placed, out=out)
    assert bits(backend.download(placed.get("residual", placed["x"]))) == bits(expected["y"])


@on_cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [4096, 4099, 20000, 1000008])
def test_alignment_and_neighbours_change_no_bit_of_a_wide_row(backend, width, dtype):
    x = Case("layer_norm", (2, width), dtype).build()[1]["x"]
    x[0] *= 1e30  # makes the other row's team take its sums twice
    alone = backend.download(pynorm.layer_norm(backend.upload(x[1])))
    together = backend.download(pynorm.layer_norm(backend.upload(LAYOUTS["one_in"](x))))
    assert bits(together[1]) == bits(alone)


@on_cuda
def test_wanting_one_gradient_changes_no_bit_of_another(backend):
    _, arguments, dy, _ = MANY_ROWS[0].build()
    _, pullback = pynorm.vjp(pynorm.layer_norm, *map(backend.upload, arguments.values()))
    dy = backend.upload(dy)
    for index, together in enumerate(pullback(dy)):
        alone = pullback(dy, needs=[i == index for i in range(3)])[index]
        assert bits(backend.download(alone)) == bits(backend.download(together))


@on_cuda
def test_first_rows_that_are_unlike_the_rest(backend):
    """The worst centre for a chunk: each of 32 threads centres on the first 8 of its 64 rows."""
    operator, arguments, dy, _ = Case("batch_norm", (2**17, 32)).build()
    arguments["x"] *= np.float32(1e-3)
    arguments["x"].reshape(-1, 8, 8 * 32, 32)[:, 0] += np.float32(77.7)
    with chosen("fewest_reduced_rows", 16):
        verify(backend, operator, arguments, np.full_like(dy, 0.1))


@on_cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_unaligned_packs_leave_their_neighbours_alone(backend, dtype):
    """Rows with gaps between them, starting at every place within a pack."""
    for width in 16, 17, 23, 24, 300:
        x = Case("layer_norm", (17, width), dtype).build()[1]["x"]
        expected = np.full((17, width + 1 + width % 2), 7, dtype)
        wider = backend.upload(expected.copy())
        expected[:, 1 : width + 1] = backend.download(pynorm.layer_norm(backend.upload(x)))
        pynorm.layer_norm(backend.upload(x), out=wider[:, 1 : width + 1])
        assert bits(backend.download(wider)) == bits(expected)


@on_cuda
@pytest.mark.parametrize(("x_size", "other_size"), [(1e15, 1e-20), (1e-15, 1e20), (1e15, 1e30)])
@pytest.mark.parametrize("scaled", ["weight", "dy"])
def test_folded_coefficients_stay_in_range(backend, x_size, other_size, scaled):
    """rstd * weight, or dy * (x - mean), would leave float32's range or come close to it."""
    case = Case("group_norm", (2, 8, 40), layout="channels_last", parameters=("weight",))
    operator, arguments, dy, _ = case.but(options={"num_groups": 2, "eps": 0.0}).build()
    arguments["x"] *= np.float32(x_size)
    (dy if scaled == "dy" else arguments["weight"])[...] *= np.float32(other_size)
    verify(backend, operator, arguments, dy)


@contextlib.contextmanager
def chosen(name, value):
    before = {choice: present for choice, present, _ in cuda_module().launch_table()}[name]
    cuda_module().set_launch_choice(name, value)
    try:
        yield
    finally:
        cuda_module().set_launch_choice(name, before)


@on_cuda
@pytest.mark.parametrize("case", TUNED, ids=str)
def test_every_choice_of_the_launch_table_is_within_bounds(backend, case):
    call = case.build()
    for name, present, values in cuda_module().launch_table():
        for value in set(values) - {present}:
            with chosen(name, value):
                verify(backend, *call)


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "value"), [("cluster", 9), ("clusters", 8)])
def test_only_what_the_launch_table_lists_can_be_chosen(emulated, name, value):
    with pytest.raises(ValueError, match=f"launch table .* {name}"):
        cuda_module().set_launch_choice(name, value)


EARLY = """
import emulator, numpy, pynorm
from support.backends import EmulatedBackend
for device in emulator.H100, emulator.AMPERE:
    with EmulatedBackend(device).active() as backend, emulator.launches() as launches:
        pynorm.batch_norm(backend.upload(numpy.eye(4)), training=True)
    print(*(launch.early for launch in launches))
"""


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", "1 1 1\n0 0 0\n"), ("0", "0 0 0\n0 0 0\n"), ("no", "is 'no', but must be 0 or 1")],
)
def test_dependent_launch_needs_hopper_and_can_be_turned_off(emulated, setting, expected):
    environment = {"PYNORM_DEPENDENT_LAUNCH": setting, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", EARLY], env=os.environ | environment, capture_output=True, text=True
    )
    assert expected in done.stdout + done.stderr


@on_cuda
def test_running_sums_of_equal_terms(backend):
    """Equal terms round the same way at each addition, so their errors add up."""
    operator, arguments, dy, _ = Case("layer_norm", (2**17, 32)).build()
    verify(backend, operator, arguments, np.full_like(dy, 0.1))


SMALL = "merge", "copy", "fill"  # kernels that do not read x


def team_of(launches):
    """The size of the teams that read x."""
    first, *others = (launch for launch in launches if not launch.kernel.startswith(SMALL))
    if others:
        return "split"
    if first.cluster > 1:
        return "cluster"
    return "registers" if "RegisterTile" in first.kernel else "block"


def launches_of(backend, case):
    """Those of the forward call, and of the backward call."""
    operator, arguments, dy, _ = case.build()
    placed = {
        k: backend.upload(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    with emulator.launches() as forward:
        _, pullback = pynorm.vjp(getattr(pynorm, operator), **placed)
    with emulator.launches() as backward:
        pullback(backend.upload(dy))
    return forward, backward


@pytest.mark.emulated
@pytest.mark.parametrize(("case", "forward", "backward"), TEAMS + FUSED_TEAMS, ids=str)
def test_a_case_gets_the_team_that_it_is_listed_for(emulated, case, forward, backward):
    assert [team_of(launches) for launches in launches_of(emulated, case)] == [forward, backward]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "count"),
    [
        (Case("group_norm", (3, 8, 40), layout="channels_last", options={"num_groups": 2}), 3),
        (Case("batch_norm", (40, 8)), 3),
        (Case("batch_norm", (3, 8, 40)), 1),
        (Case("batch_norm", (128, 64, 7, 7)), 1),
    ],
    ids=str,
)
def test_parameter_gradients_need_no_launch_of_their_own(emulated, case, count):
    assert [len(launches) for launches in launches_of(emulated, case)] == [count, count]


@pytest.mark.emulated
def test_the_cases_reach_every_kernel(emulated):
    command = ["nm", "--dynamic", "--demangle", "--defined-only", emulator.module().__file__]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = {emulator.short_name(line.split(maxsplit=2)[2]) for line in symbols.splitlines()}
    kernels = {name for name in names if name.partition("<")[0].endswith("_kernel")}
    kernels -= {"probe_kernel", "emulator::wait_for_previous_kernel"}
    reached = {
        launch.kernel
        for case in ACCESSES
        for launches in launches_of(emulated, case)
        for launch in launches
    }
    # test_sync_batch_norm.py and test_nccl.py launch these.
    across_ranks = {name for name in kernels if re.search("merge_rank|_frame|mark_finished", name)}
    assert reached == kernels - across_ranks


@pytest.mark.emulated
@pytest.mark.parametrize(
    "device", [emulator.H100, emulator.AMPERE, emulator.TURING, emulator.PARTITION]
)
@pytest.mark.parametrize(
    "case",
    [
        *(Case("add_layer_norm", (3, width)) for width in (4096, 8192, 16384, 16388)),
        Case("layer_norm", (2, 500, 33), "float64", options={"axis": 1}),
        Case("group_norm", (2, 4, 80, 80), options={"num_groups": 2}),
        Case("group_norm", (2, 4, 99, 99), options={"num_groups": 2}),
        MANY_ROWS[0],
        Case("gated_rms_norm", (3, 8192)),
        Case("quantized_layer_norm", (2, 16384), options={"dtype": "int8"}),
        Case("batch_norm", (300, 64), extras=("skip",), options={"activation": "relu"}),
        Case("batch_norm", (300, 64), "bfloat16", other_dtype="float32"),
    ],
    ids=str,
)
def test_cards_of_other_sizes_and_ages(case, device):
    with EmulatedBackend(device).active() as backend:
        verify(backend, *case.build())


@pytest.mark.emulated
def test_the_widest_strips_fit_the_smallest_shared_memory():
    case = Case("layer_norm", (2048, 256), "float16", options={"axis": 0})
    with EmulatedBackend(emulator.TURING).active() as backend, chosen("teams_side_by_side", 32):
        verify(backend, *case.build())


@pytest.mark.emulated
@pytest.mark.parametrize("layout", ["c", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        Case("batch_norm", (1, 3, 640, 640)),
        Case("group_norm", (1, 3, 640, 640), options={"num_groups": 1}),
    ],
    ids=str,
)
def test_one_image_with_three_channels_fills_a_card(case, layout):
    with EmulatedBackend(emulator.H100).active() as backend:
        forward, backward = launches_of(backend, case.but(layout=layout))
    passes = [launch for launch in forward + backward if not launch.kernel.startswith("merge")]
    assert len(passes) == 4
    assert min(launch.blocks for launch in passes) >= 132


@pytest.mark.emulated
def test_rows_that_are_far_apart(emulated):
    """Offsets past 2^31 elements, in memory of which only the rows are ever touched."""
    _, arguments, dy, _ = Case("layer_norm", (3, 512), "float16").build()
    expected = run(emulated, "layer_norm", arguments, dy)
    sparse = np.zeros((3, 2**30 + 512), np.float16)[:, :512]
    sparse[...] = arguments["x"]
    x = emulated.cupy.over(sparse)
    parameters = [emulated.upload(arguments[name]) for name in ("weight", "bias")]
    y, pullback = pynorm.vjp(pynorm.layer_norm, x, *parameters)
    pullback(emulated.upload(dy), out=(x, None, None))
    assert bits(emulated.download(y)) == bits(expected["y"])
    assert bits(sparse) == bits(expected["dx"])
