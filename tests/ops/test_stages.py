"""No stage is ever ignored: on each path that a shape can select, a call is right or refused."""

import math

import pytest
from support.backends import CPU_BACKENDS
from support.stage_walk import BATCH, FEATURES, GROUPS, OPERATORS, Binding, Path, on_each, walk

CPU = Binding(*CPU_BACKENDS[-1].values)

PATHS = [
    Path("rows in lanes", FEATURES, (2, 70, 5)),
    Path("columns in lanes", FEATURES, (2, 5, 70), (1,)),
    Path("samples in lanes", FEATURES, (70, 3, 5)),
    Path("rows", FEATURES, (2, 3, 37)),
    Path("rows in segments", FEATURES, (2, 1, 9000)),
    Path("columns", FEATURES, (2, 13, 37), (1,)),
    Path("narrow columns", FEATURES, (2, 50, 3), (1,)),
    Path("groups in lanes", GROUPS, (70, 4, 3)),
    Path("channels first", GROUPS + BATCH, (2, 4, 37)),
    Path("channels last", GROUPS + BATCH, (2, 4, 37), layout="channels_last"),
    Path("wide groups", ("group",), (2, 8400, 2)),
    Path("groups as rows", ("group",), (3, 80)),
    Path("rows as groups", ("layer", "rms"), (2, 4, 12000), (1, 2)),
    Path("masked", OPERATORS, (2, 4, 37), controls=("where",)),
    Path("given statistics", OPERATORS, (2, 4, 5), (1,), controls=("stats",)),
    Path("segments", OPERATORS, (9, 4), controls=("segments",)),
]


@on_each(PATHS)
def test_a_combination_is_right_or_refused(path, op):
    walk(CPU, path, op)


@pytest.mark.parametrize("op", OPERATORS)
def test_no_company_gets_a_stage_past_the_checks(op):
    walk(CPU, Path("small", OPERATORS, (2, 4, 3)), op, most_refused_stages=math.inf)
