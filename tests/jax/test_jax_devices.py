"""Several devices, which are the host's."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_cases import FORMS, IMAGES, ROWS, RUNNING, Problem, mesh_of, placed, specs_of
from support.cases import Case

import pynorm.jax

P = PartitionSpec
LARGE_MEANS = [
    Case("batch_norm", (4, 6), values=1e6),  # a value per channel and device
    Case("batch_norm", IMAGES, values=-1e6, options={"activation": "silu"}, extras=("skip",)),
    Case("batch_norm", IMAGES, "bfloat16", options={"channel_axis": -1, "dtype": "float32"}),
]


def run_compiled(problems, arrays):
    """The results, verified, and the collectives that the program has."""
    steps = jax.jit(lambda arrays: list(map(Problem.step, problems, arrays)))
    program = steps.lower(arrays).compile()
    results = program(arrays)
    for problem, found in zip(problems, results, strict=True):
        problem.verify(found)
    return results, set(re.findall(r" (all-\w+|collective-\w+)[-\w]*\(", program.as_text()))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_is_not_gathered(kind):
    mesh, problems = mesh_of(kind, data=4), [Problem(case) for case in FORMS + LARGE_MEANS]
    arrays = [placed(problem, mesh, "data") for problem in problems]
    with jax.set_mesh(mesh):
        results, collectives = run_compiled(problems, arrays)
    assert collectives == {"all-reduce"}
    for found, given in zip(results, arrays, strict=True):
        for name in found.keys() & {"y", "dx", "total", "scale"}:
            assert found[name].sharding.is_equivalent_to(given["x"].sharding, given["x"].ndim)


def test_inference_on_a_sharded_batch_communicates_nothing():
    x = jax.device_put(np.ones(ROWS, np.float32), NamedSharding(mesh_of(data=4), P("data")))
    program = jax.jit(jax.vmap(pynorm.jax.layer_norm)).lower(x).compile().as_text()
    assert "pynorm_forward" in program
    assert "all-" not in program
    assert "callback" not in program
    assert pynorm.jax.layer_norm(x).sharding.is_equivalent_to(x.sharding, x.ndim)


def test_other_axes_that_keep_apart_are_not_gathered_either():
    mesh = mesh_of(data=2, model=2)
    cases = [
        Case("rms_norm", (2, 4, 16)).varying(1, 2),
        Case("instance_norm", IMAGES),
        Case("batch_norm", IMAGES),
        Case("batch_norm", (2, 4, 3), options={"channel_axis": -1}),
    ]
    problems = [Problem(case) for case in cases]
    arrays = [placed(problem, mesh, "data", "model") for problem in problems]
    for each in arrays[1:3]:
        for name in "weight", "bias", *RUNNING:
            if name in each:
                each[name] = jax.device_put(each[name], NamedSharding(mesh, P("model")))
    assert run_compiled(problems, arrays)[1] == {"all-reduce"}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_normalized_axis_gives_the_right_values(kind):
    mesh = mesh_of(kind, data=2, model=2)
    cases = [Case("add_rms_norm", (4, 16)), Case("group_norm", IMAGES, options={"num_groups": 3})]
    problems = [Problem(case) for case in cases]
    arrays = [placed(problem, mesh, "data", "model") for problem in problems]
    arrays[0]["residual"] = jax.device_put(arrays[0]["residual"], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        run_compiled(problems, arrays)


def test_padding_of_an_uneven_split_is_not_taken_for_samples():
    problem, by_sample = Problem(Case("batch_norm", (7, 3))), NamedSharding(mesh_of(d=4), P("d"))

    def step(arrays):
        return problem.step(
            arrays | {"x": jax.lax.with_sharding_constraint(arrays["x"], by_sample)}
        )

    problem.verify(jax.jit(step)(problem.arrays))


def shard_mapped(problem, mesh, axes, **keywords):
    x = problem.arrays["x"]
    results = jax.eval_shape(Problem(problem.case).forward, problem.arrays)
    return jax.shard_map(
        problem.forward,
        mesh=mesh,
        in_specs=(specs_of(problem.arrays, x, axes),),
        out_specs=specs_of(results, x, axes),
        **keywords,
    )


def synchronized(case, axis_name):
    problem = Problem(case)
    if problem.operator == "batch_norm":
        problem.function = functools.partial(pynorm.jax.sync_batch_norm, axis_name=axis_name)
    return problem


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_gives_what_the_whole_batch_does(check_vma):
    mesh, axes = mesh_of(outer=2, inner=2), ("outer", "inner")
    # JAX sums the ranks' gradients in their own dtype, so a 16-bit one would round four times.
    cases = [case.but(parameter_dtype="float32") for case in LARGE_MEANS + FORMS * check_vma]
    problems = [synchronized(case, axes) for case in cases]

    def steps(arrays):
        return [
            problem.step(own, shard_mapped(problem, mesh, axes, check_vma=check_vma))
            for problem, own in zip(problems, arrays, strict=True)
        ]

    for problem, found in zip(problems, jax.jit(steps)([p.arrays for p in problems]), strict=True):
        problem.verify(found)


def test_a_lone_rank_gives_running_statistics_that_do_not_vary():
    problem = synchronized(LARGE_MEANS[1], "data")
    forward = shard_mapped(problem, mesh_of(data=1), "data")
    problem.verify(jax.jit(lambda arrays: problem.step(arrays, forward))(problem.arrays))


def test_shard_map_over_some_axes_of_a_mesh():
    mesh, problem = mesh_of(data=2, model=2), synchronized(LARGE_MEANS[1], "data")
    forward = shard_mapped(problem, mesh, "data", axis_names={"data"})
    arrays = placed(problem, mesh, "data", "model")
    problem.verify(jax.jit(lambda arrays: problem.step(arrays, forward))(arrays))


def test_ranks_along_a_mesh_axis_and_a_mapped_one_under_strict_promotion():
    problem = synchronized(LARGE_MEANS[0], ("data", "examples"))
    out_axes = {"y": 0, **dict.fromkeys(RUNNING)}

    def on_a_device(arrays):
        def example(x):
            return Problem.forward(problem, arrays | {"x": x[None]})

        results = jax.vmap(example, out_axes=out_axes, axis_name="examples")(arrays["x"])
        return results | {"y": results["y"][:, 0]}

    problem.forward = on_a_device
    forward = shard_mapped(problem, mesh_of(data=2), "data", check_vma=False)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        problem.verify(jax.jit(lambda arrays: problem.step(arrays, forward))(problem.arrays))


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_ranks_of_vmap_and_pmap_get_their_shares(transform):
    problem = synchronized(LARGE_MEANS[1], "ranks")
    split = {n: a.reshape(4, 1, *a.shape[1:]) for n, a in problem.arrays.items() if a.ndim > 1}
    with jax.default_device(jax.devices("cpu")[0]):
        step = transform(lambda own: problem.step(problem.arrays | own), axis_name="ranks")
        found = jax.tree.map(np.asarray, (jax.jit(step) if transform is jax.vmap else step)(split))
    for name in RUNNING:
        assert (found[name] == found[name][0]).all()
    problem.verify(
        {name: found[name].reshape(IMAGES) for name in ("y", "dx", "dskip")}
        | {name: found[name].sum(0) for name in ("dweight", "dbias")}
        | {name: found[name][0] for name in RUNNING}
    )
