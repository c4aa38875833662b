"""`where` and `segments` under each of JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType
from jax_cases import IMAGES, RUNNING, SELECTIONS, Problem, calls_in, mesh_of, placed
from support.cases import Case
from support.statistics_cases import packed
from test_jax_derivatives import Curved, verify_together
from test_jax_devices import run_compiled, shard_mapped, synchronized
from test_jax_export import exported, symbolic
from test_jax_vmap import example

import pynorm.jax

LAYER, L2, GROUP, BATCH, FROZEN, SEGMENTS, BOTH = SELECTIONS


def with_nan_directions(case):
    problem = Curved(case)
    for name in problem.direction.keys() & {"x", "dy", "skip"}:
        problem.direction[name][np.isnan(problem.arrays[name])] = np.nan
    return problem


@pytest.mark.parametrize("case", [L2, GROUP, FROZEN], ids=str)
def test_second_derivatives_leave_out_what_is_masked(platform, case):
    verify_together([with_nan_directions(case if case is L2 else case.but(values=1e4))])


def test_third_derivatives_are_those_of_each_sample_alone(platform):
    x, dy = np.random.default_rng(0).standard_normal((2, 9, 2), np.float32)
    where = np.arange(9)[:, None] < 7  # which leaves the last segment no value, and no finite rstd

    @functools.partial(jax.jit, static_argnums=0)
    def third(function, x, dy):
        for _ in range(3):
            function = jax.grad(lambda x, inner=function: (inner(x) * dy).sum())
        return function(x)

    def formula(x):
        parts = [(part - part.mean(0)) / part.std(0) for part in (x[:3], x[3:7])]
        return jnp.concatenate([*parts, jnp.zeros((2, 2))])

    ours = functools.partial(pynorm.jax.instance_norm, eps=0, where=where, segments=[0, 3, 8, 9])
    found, exact = third(ours, *np.where(where, [x, dy], np.nan)), third(formula, x, dy)
    np.testing.assert_allclose(found, exact, atol=1e-4 * np.abs(exact).max(), equal_nan=False)


def test_a_long_segment_keeps_its_digits(platform):
    both = np.random.default_rng(0).choice(np.float32([-1, 1]), (2, 2**18, 1))

    def curvature(x, dy, **segments):
        def gradient(z):
            return jax.vjp(functools.partial(pynorm.jax.instance_norm, **segments), z)[1](dy)[0]

        return jax.jvp(gradient, (x,), (x / 10,))[1].ravel()

    rows = np.concatenate([both[:, :5], both], 1)
    found = jax.jit(curvature)(*rows, segments=np.array([0, 5, rows.shape[1]]))
    np.testing.assert_allclose(found[5:], jax.jit(curvature)(*both.reshape(2, 1, 1, -1)), atol=1e-5)


@pytest.mark.parametrize("case", [LAYER, GROUP.but(shape=(1, *IMAGES[1:])), BATCH, BOTH], ids=str)
def test_any_of_them_may_be_mapped(platform, case):
    problem = Problem(case)
    problem.arrays = jax.tree.map(np.nan_to_num, problem.arrays)
    other = {"x": problem.arrays["x"] ** 2, "where": ~problem.arrays["where"]}
    other |= {"segments": np.array([0, 2, 9, 12])} if case.lengths else {}

    def over(name):
        both = np.stack([problem.arrays[name], other[name]], -1)
        return jax.vmap(lambda own: problem.step(problem.arrays | {name: own}), -1)(both)

    found = jax.jit(lambda: {name: over(name) for name in other})()
    for name, results in found.items():
        problem.verify(example(results, 0))
        problem.verify(example(results, 1), problem.arrays | {name: other[name]})


def test_a_shared_mask_is_not_expanded():
    mapped = jax.vmap(functools.partial(pynorm.jax.layer_norm, where=np.arange(5) < 3))
    x = jnp.ones((7, 2, 5))
    assert [call.repeats for call in calls_in(mapped, x)] == [0]
    assert "bool[7" not in str(jax.make_jaxpr(mapped)(x))


def over_ranks(problem):
    def forward(arrays):
        own = {name: arrays[name][:, None] for name in ("x", "skip", "where") if name in arrays}
        each = jax.vmap(lambda own: problem.forward(arrays | own)["y"], axis_name="ranks")
        return {"y": jax.checkpoint(each)(own)[:, 0]}

    return forward


def test_second_derivatives_of_ranks_with_different_counts(platform):
    problem = with_nan_directions(BATCH)
    problem.function = functools.partial(pynorm.jax.sync_batch_norm, axis_name="ranks")
    verify_together([problem], [over_ranks(problem)])


def test_ranks_and_channels_with_too_few_values():
    problem = synchronized(Case("batch_norm", (4, 3), values=1e6), "data")
    problem.arrays["where"] = np.arange(4)[:, None] < np.array([0, 1, 3])
    forward = shard_mapped(problem, mesh_of(data=4), "data")
    found = jax.jit(lambda arrays: problem.step(arrays, forward))(problem.arrays)
    problem.verify(found)
    for name in RUNNING:
        assert (found[name] == problem.arrays[name]).tolist() == [True, True, False]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_arrays(kind):
    mesh = mesh_of(kind, data=2, model=2)
    masked = [Problem(case) for case in (LAYER, GROUP, BATCH)]
    segmented = Problem(SEGMENTS)
    with jax.set_mesh(mesh):
        _, collectives = run_compiled(masked, [placed(p, mesh, "data") for p in masked])
        run_compiled([segmented], [placed(segmented, mesh, "data", "model")])
    assert collectives == {"all-reduce"}


def test_second_derivatives_of_sharded_segments():
    mesh, problem = mesh_of(AxisType.Explicit, data=2, model=2), with_nan_directions(BOTH)
    with jax.set_mesh(mesh):
        verify_together([problem], arrays=[placed(problem, mesh, "data", "model")])


def test_a_symbolic_mask(platform):
    problem = Problem(BATCH)
    problem.verify(exported(problem.step, symbolic(problem)).call(problem.arrays))


def test_a_symbolic_number_of_segments(platform):
    def product(x, segments):
        gradient = jax.grad(lambda x: (pynorm.jax.group_norm(x, 2, segments=segments) ** 3).sum())
        return jax.jvp(gradient, (x,), (x * x,))[1]

    arrays = [Problem(packed((7, 0, 5), 6, 2)).arrays[name] for name in ("x", "segments")]
    shapes = export.symbolic_args_specs(arrays, ["n, 2 * c", "s"])
    found = exported(product, *shapes).call(*arrays)
    np.testing.assert_allclose(found, jax.jit(product)(*arrays), atol=1e-4, equal_nan=False)


def test_offsets_of_any_integer_type(platform):
    x = np.float32([[1], [3], [7], [5]])
    for offsets in [0, 2, 4], np.uint32([0, 2, 4]), jnp.int8([0, 2, 4]):
        y = pynorm.jax.instance_norm(x, eps=0, segments=offsets)
        assert y.ravel().tolist() == [-1, 1, 1, -1]


def test_bad_values_are_refused():
    x = np.ones((4, 2), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        for offsets in [1, 2, 4], [0, 2, 3], [0, 5, 4]:
            with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="segments"):
                pynorm.jax.instance_norm(x, segments=offsets).block_until_ready()
    for offsets in [0, 2**32 + 4], np.array([0, 2**32 + 4]), [[0], [2, 4]]:
        with pytest.raises(ValueError, match=r"^segments"):
            pynorm.jax.instance_norm(x, segments=offsets)
    with pytest.raises(TypeError, match=r"x is a masked array.*where="):
        pynorm.jax.layer_norm(np.ma.masked_less(x, 0))
