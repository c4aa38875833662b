import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import export
from jax_cases import FORMS, Problem
from support.cases import Case

import pynorm.jax

ALLOWED = [
    export.DisabledSafetyCheck.custom_call(f"pynorm_{way}") for way in ("forward", "backward")
]


def exported(function, *shapes):
    return export.export(jax.jit(function), disabled_checks=ALLOWED)(*shapes)


def symbolic(problem):
    """Every length of x is a symbol, or a multiple of one where it must divide."""
    shape = problem.case.shape
    factors = {
        1: problem.options.get("num_groups", 1),
        len(shape) - 1: problem.options.get("block", 1),
    }
    lengths = export.symbolic_shape(
        ", ".join(f"{factors.get(a, 1)} * n{a}" for a in range(len(shape)))
    )
    symbols = dict(zip(shape, lengths, strict=True))
    fixed = problem.case.per_group
    return {
        name: jax.ShapeDtypeStruct(
            [n if name in fixed else symbols.get(n, n) for n in a.shape], a.dtype
        )
        for name, a in problem.arrays.items()
    }


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_a_step_with_symbolic_lengths(platform, case):
    problem = Problem(case)
    problem.verify(exported(problem.step, symbolic(problem)).call(problem.arrays))


def test_a_hessian_times_a_vector_with_symbolic_lengths(platform):
    def product(x):
        gradient = jax.grad(
            lambda x: (jax.vmap(lambda x: pynorm.jax.group_norm(x[None], 2))(x) ** 3).sum()
        )
        return jax.jvp(gradient, (x,), (x * x,))[1]

    program = exported(
        product, jax.ShapeDtypeStruct(export.symbolic_shape("n, 2 * c, p"), "float32")
    )
    x = np.random.default_rng(0).standard_normal((3, 6, 5), np.float32)
    np.testing.assert_allclose(program.call(x), jax.jit(product)(x), atol=1e-4)


def test_lengths_that_may_differ_are_refused():
    problem = Problem(Case("rms_norm", (4, 16)))
    shapes = symbolic(problem) | {"weight": problem.arrays["weight"]}
    with pytest.raises(ValueError, match=r"weight has shape \(16,\).*symbolic lengths"):
        exported(problem.forward, shapes)


def test_groups_that_do_not_divide_are_refused_when_the_program_runs():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n, c"), "float32")
    program = exported(lambda x: pynorm.jax.group_norm(x, 2), shape)
    with pytest.raises(jax.errors.JaxRuntimeError, match="num_groups"):
        program.call(np.ones((2, 5), np.float32)).block_until_ready()


def test_a_program_and_its_gradient_load_in_a_new_process():
    script = """
import sys, jax, numpy as np, pynorm.jax
call = jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call
y, pullback = jax.vjp(call, np.float32([[3, 4]]))
np.testing.assert_allclose(y, [[0.6, 0.8]], rtol=1e-6)
np.testing.assert_allclose(pullback(np.float32([[1, 0]])), [[[0.128, -0.096]]], rtol=1e-5)
"""
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 2"), "float32")
    program = exported(pynorm.jax.l2_normalize, shape).serialize(vjp_order=1)
    subprocess.run([sys.executable, "-c", script], input=bytes(program), check=True)
