import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_cases import FORMS, IMAGES, Problem, calls_in, verify_ranks_of_a_vmap
from support.cases import Case

import pynorm.jax

LONE_SAMPLES = [case.but(shape=(1, *IMAGES[1:])) for case in FORMS if case.shape == IMAGES]
EXAMPLES = 3


def example(tree, index, axis=0):
    return jax.tree.map(lambda array: np.take(np.asarray(array), index, axis), tree)


@pytest.mark.parametrize("case", FORMS + LONE_SAMPLES, ids=str)
def test_each_example_has_its_own_results_and_gradients(platform, case):
    problem = Problem(case)
    examples = [Problem(case.but(seed=seed)).arrays for seed in range(EXAMPLES)]
    stacked = jax.tree.map(lambda *each: np.stack(each, -1), *examples)
    parameters = [name for name in stacked if name in ("weight", "bias")]
    choices = [names for names in (["x"], parameters, [*stacked]) if names]

    def over(names, stacked):
        mapped = {name: stacked[name] for name in names}
        return jax.vmap(lambda own: problem.step(problem.arrays | own), -1)(mapped)

    found = jax.jit(lambda stacked: [over(names, stacked) for names in choices])(stacked)
    for names, results in zip(choices, found, strict=True):
        for index, own in enumerate(examples):
            problem.verify(example(results, index), problem.arrays | {n: own[n] for n in names})


def group_norm(x, *parameters):
    return pynorm.jax.group_norm(x[None], 3, *parameters, activation="silu")[0]


PER_EXAMPLE = [
    (Case("layer_norm", (4, 3, 16), "bfloat16"), jax.vmap(pynorm.jax.layer_norm, (0, None, None))),
    (Case("group_norm", IMAGES, options={"num_groups": 3, "activation": "silu"}), group_norm),
]


@pytest.mark.parametrize(("case", "function"), PER_EXAMPLE, ids=["tokens", "images"])
def test_a_model_written_for_one_example_makes_the_calls_of_a_batch(platform, case, function):
    problem = Problem(case)

    def forward(arrays):
        return {"y": jax.vmap(function, (0, None, None))(*map(arrays.get, ("x", "weight", "bias")))}

    def step(arrays):
        return problem.step(arrays, forward)

    problem.verify(jax.jit(step)(problem.arrays))
    assert [call.repeats for call in calls_in(step, problem.arrays)] == [0, 0]
    shapes = [v.aval.shape for e in jax.make_jaxpr(step)(problem.arrays).eqns for v in e.outvars]
    assert all(shape[-1:] != (16,) or shape in (case.shape, (16,)) for shape in shapes)


def test_gradients_of_an_ensemble_within_an_ensemble(platform):
    case = Case("batch_norm", IMAGES)
    problems = [Problem(case.but(seed=seed)) for seed in range(6)]
    stacked = jax.tree.map(
        lambda *each: np.stack(each).reshape(2, 3, *each[0].shape), *(p.arrays for p in problems)
    )
    first = problems[0]
    results = jax.jit(lambda arrays: first.step(arrays, jax.vmap(jax.vmap(first.forward))))(stacked)
    for index, problem in enumerate(problems):
        problem.verify(example(example(results, index // 3), index % 3))


def test_a_batch_norm_synchronized_over_the_mapped_axis(platform):
    verify_ranks_of_a_vmap()


def test_synchronized_ranks_with_weights_of_their_own(platform):
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 5, 3), np.float32)
    weights = np.float32([[0.2, 1, -1], [3, 1, 2]])

    def layer(x, weight):
        return pynorm.jax.sync_batch_norm(x, weight, training=True, axis_name="ranks")

    def formula(x, weights):
        return (x - x.mean((0, 1))) * jax.lax.rsqrt(x.var((0, 1)) + 1e-5) * weights[:, None]

    found, exact = (
        jax.vjp(function, x, weights)[1](dy)
        for function in (jax.vmap(layer, axis_name="ranks"), formula)
    )
    for result, expected in zip(found, exact, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_scale_for_each_example(platform):
    x, scales = np.float32([[1, 3]]), np.float32([0.5, 0.125])
    q, scale = jax.vmap(lambda s: pynorm.jax.quantized_layer_norm(x, dtype="int8", scale=s))(scales)
    assert q.tolist() == [[[-2, 2]], [[-8, 8]]]
    assert scale.tolist() == scales.tolist()


@pytest.mark.parametrize("operator", ["layer_norm", "instance_norm"])
def test_no_examples(platform, operator):
    def loss(x, weight):
        return jax.vmap(getattr(pynorm.jax, operator), (0, None))(x, weight).sum()

    dx, dweight = jax.grad(loss, (0, 1))(jnp.ones((0, 2, 3, 3)), jnp.ones(3))
    assert dx.shape == (0, 2, 3, 3)
    assert dweight.tolist() == [0, 0, 0]


def test_the_mapped_axis_does_not_make_a_bad_call_pass():
    with pytest.raises(ValueError, match=r"axis -2 is out of range for x of shape \(4,\)"):
        jax.vmap(lambda x: pynorm.jax.layer_norm(x, axis=-2))(jnp.ones((3, 4)))
    with pytest.raises(ValueError, match=r"weight has shape \(3, 4\), but must have \(4,\)"):
        jax.vmap(lambda x: pynorm.jax.layer_norm(x, jnp.ones((3, 4))))(jnp.ones((3, 4)))


@pytest.mark.parametrize("case", [FORMS[0], FORMS[5], FORMS[8], FORMS[9], FORMS[14]], ids=str)
def test_a_result_is_mapped_only_if_it_depends_on_what_is(platform, case):
    problem, other = Problem(case), Problem(case.but(seed=1)).arrays
    step = jax.jit(problem.step)
    usual = step(problem.arrays)
    for name, array in other.items():
        changed = step(problem.arrays | {name: array})
        axes = {n: None if (usual[n] == changed[n]).all() else 0 for n in usual}
        each = jax.vmap(lambda own, name=name: problem.step(problem.arrays | {name: own}), 0, axes)
        found = jax.jit(each)(np.stack([problem.arrays[name], array]))
        second = {n: found[n] if axis is None else found[n][1] for n, axis in axes.items()}
        problem.verify(second, problem.arrays | {name: array})


def test_running_statistics_of_an_ensemble_of_none(platform):
    def member(weight):
        return pynorm.jax.batch_norm([[1.0], [3.0]], weight, training=True, running_mean=[0.0])[1]

    np.testing.assert_allclose(jax.vmap(member, 0, None)(jnp.ones((0, 1))), [0.2])
