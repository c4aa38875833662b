import jax
import pytest
from jax_cases import Problem
from support.fused_cases import FUSED_HARD_CASES, FUSED_REGIME_CASES
from support.statistics_cases import STATISTICS_REPEATS
from support.table import LAYOUT_CASES, TABLE

# JAX's arrays have one layout. The plain hard cases and regimes show that XLA's threads serve.
REPEATS = {*map(str, LAYOUT_CASES + FUSED_HARD_CASES + FUSED_REGIME_CASES + STATISTICS_REPEATS)}
DENSE = [
    case.but(layout="c", other_layout=None, parameter_layout="c", where_layout="c")
    for case in TABLE
    if str(case) not in REPEATS and not case.given_stats
]
CASES = {str(case): case for case in DENSE}
PER_PROGRAM = 25  # compiling is most of the time, and is quicker for many calls at once


def programs(wide):
    cases = [case for name, case in CASES.items() if ("float64" in name) == wide]
    return [
        pytest.param(cases[first : first + PER_PROGRAM], wide, id=f"x{64 if wide else 32}-{first}")
        for first in range(0, len(cases), PER_PROGRAM)
    ]


@pytest.mark.parametrize(("cases", "wide"), programs(False) + programs(True))
def test_within_bounds(platform, cases, wide):
    problems = [Problem(case) for case in cases]
    with jax.enable_x64(wide):
        steps = jax.jit(lambda arrays: list(map(Problem.step, problems, arrays)))
        results = steps([problem.arrays for problem in problems])
    for problem, found in zip(problems, results, strict=True):
        problem.verify(found)
