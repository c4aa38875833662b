"""Every combination of stages, on each family of CUDA kernels and each size of team."""

import emulator
import pytest
from support.backends import CUDA_BACKENDS, EmulatedBackend
from support.stage_walk import BATCH, FEATURES, GROUPS, Binding, Path, on_each, walk

# On a card with little shared memory and no clusters, even a short statistic is split.
SPLIT = [
    Path("split rows", FEATURES, (1, 1, 16392)),
    Path("split columns", FEATURES, (1, 1100, 8), (1,)),
    Path("split planes", GROUPS + BATCH, (2, 2, 16392)),
]
ON_CHIP = [
    Path("rows in packs", FEATURES, (2, 3, 40)),
    Path("rows by values", FEATURES, (2, 3, 13)),
    Path("columns in packs", FEATURES, (2, 5, 8), (1,)),
    Path("columns by values", FEATURES, (2, 5, 7), (1,)),
    Path("planes in packs", GROUPS + BATCH, (2, 4, 40)),
    Path("planes by values", GROUPS + BATCH, (2, 4, 13)),
    Path("channels last in packs", GROUPS + BATCH, (2, 8, 5), layout="channels_last"),
    Path("channels last by values", GROUPS + BATCH, (2, 6, 5), layout="channels_last"),
]


@pytest.mark.parametrize("backend", CUDA_BACKENDS, indirect=True)
@on_each(ON_CHIP)
def test_a_combination_is_right_or_refused(backend, path, op):
    walk(Binding(backend), path, op)


@pytest.mark.emulated
@on_each(SPLIT)
def test_likewise_where_a_statistic_is_split(path, op):
    with EmulatedBackend(emulator.TURING).active() as backend, emulator.launches() as launches:
        walk(Binding(backend), path, op)
    assert any(launch.kernel.startswith("merge") for launch in launches)
