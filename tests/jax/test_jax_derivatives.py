"""Forward mode and higher orders, held against differences of the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from jax.test_util import check_grads
from jax_cases import FORMS, IMAGES, LEARNED, ROWS, Problem, mesh_of, placed, specs_of
from support.cases import ACTIVATIONS, Case, bits

import pynorm.jax
from pynorm._ops._vjp import backward_arguments

SMOOTH = Case("batch_norm", IMAGES, values=1e4, options={"activation": "silu"}, extras=("skip",))
CASES = [
    *(case.but(dtype="float32") for case in FORMS if not case.operator.startswith("quantized")),
    Case("layer_norm", ROWS, parameters=()),
    Case("l2_normalize", ROWS, options={"eps": 4.0, "eps_mode": "max"}),  # clamps some rows
    Case("gated_rms_norm", ROWS, options={"gate_first": True, "activation": "sigmoid"}),
    *(
        Case("layer_norm", (3, 8), options={"activation": name})
        for name in ACTIVATIONS
        if "gelu" in str(name)
    ),
]


class Curved(Problem):
    """The gradient of sum(dy * y) + sum(dtotal * total), and a direction for every array."""

    def __init__(self, case):
        super().__init__(case)
        rng = np.random.default_rng(1)
        self.direction = {
            name: rng.normal(size=array.shape).astype(array.dtype)
            for name, array in self.arrays.items()
            if name in (*LEARNED, "dy", "dtotal")
        }

    def first(self, moved, forward=None):
        found = self.step(self.arrays | moved, forward)
        return {name: each for name, each in found.items() if not name.startswith("running")}

    def derivatives(self, arrays, forward=None):
        """Along the direction: of results and gradients by jvp, and of gradients by grad."""
        point = {name: arrays[name] for name in self.direction}
        learned = [name for name in point if name in LEARNED]

        def slope(moved):
            found = self.first(moved, forward)
            return sum((found[f"d{n}"] * self.direction[n]).sum(dtype=float) for n in learned)

        direction = {n: jnp.zeros_like(point[n]) + each for n, each in self.direction.items()}
        _, by_jvp = jax.jvp(lambda moved: self.first(moved, forward), (point,), (direction,))
        return by_jvp, jax.grad(slope)(point)

    def _difference(self, names):
        def at(step):
            arrays = {
                name: array if name in ("where", "segments") else array.astype(np.longdouble)
                for name, array in self.arrays.items()
            }
            arrays |= {
                name: arrays[name] + step * self.direction[name].astype(float) for name in names
            }
            dy, dtotal = arrays.pop("dy"), arrays.pop("dtotal", None)
            arguments, total = arrays | self.options, {}
            operator = self.operator.removeprefix("add_")
            if dtotal is not None:
                stored = self.arrays["x"] + self.arrays["residual"]
                lost = self.arrays["x"].astype(float) + self.arrays["residual"] - stored
                arguments["x"] = total["total"] = arguments["x"] + arguments.pop("residual") - lost
                arguments.pop("total_dtype", None)
            y, stats = getattr(pynorm.reference, operator)(**arguments, return_stats=True)
            backward = getattr(pynorm.reference, f"{operator}_backward")
            found = backward(dy, arguments["x"], stats, **backward_arguments(arguments))._asdict()
            if dtotal is not None:
                found["dx"] = found["dresidual"] = found["dx"] + dtotal
            return {"y": y, **total, **{n: each for n, each in found.items() if each is not None}}

        ahead, behind = at(1e-7), at(-1e-7)
        return {name: (ahead[name] - behind[name]) / 2e-7 for name in ahead}

    def verify_derivatives(self, by_jvp, by_grad, first_bound=1e-5, second_bound=1e-4):
        along_learned = self._difference(self.direction.keys() & LEARNED)
        # The Hessian is symmetric, and the slope's derivative by dy is the tangent of y.
        sources = {name: {"dy": "y", "dtotal": "total"}.get(name, f"d{name}") for name in by_grad}
        for found, exact in (
            (by_jvp, self._difference(self.direction)),
            ({sources[name]: each for name, each in by_grad.items()}, along_learned),
        ):
            assert found.keys() == exact.keys()
            for name, values in exact.items():
                bound = second_bound if name.startswith("d") else first_bound
                error = np.abs(np.asarray(found[name], float) - values).max()
                assert error <= bound * max(np.abs(values).max(), 1e-3), (str(self.case), name)


def verify_together(problems, forwards=None, arrays=None):
    """In one program, since compiling is most of the time."""
    forwards = forwards or [None] * len(problems)
    program = jax.jit(lambda arrays: list(map(Curved.derivatives, problems, arrays, forwards)))
    for problem, found in zip(
        problems, program(arrays or [p.arrays for p in problems]), strict=True
    ):
        problem.verify_derivatives(*found)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_second_derivatives_on_a_large_mean(platform, case):
    is_centred = "rms" not in case.operator and "l2" not in case.operator
    verify_together([Curved(case.but(values=1e4) if is_centred else case)])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_x_drops_out(platform, scale):
    x, direction = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)

    @jax.jit
    def product(scale):
        def loss(x):
            return (pynorm.jax.layer_norm(x * scale, eps=0, activation="silu") * direction).sum()

        return jax.jvp(jax.grad(loss), (x,), (direction,))[1]

    np.testing.assert_allclose(product(scale), product(1.0), atol=1e-5)


def test_sixteen_bits_are_rounded_once(platform):
    problem = Curved(Case("group_norm", IMAGES, "bfloat16", options={"num_groups": 2}))
    problem.verify_derivatives(*jax.jit(problem.derivatives)(problem.arrays), 8e-3, 8e-3)


@pytest.mark.parametrize(
    "function",
    [
        pynorm.jax.layer_norm,
        lambda x, w: pynorm.jax.group_norm(x, 2, w, channel_axis=-1, activation="silu"),
    ],
)
def test_check_grads(platform, function):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        arguments = rng.normal(size=(2, 3, 4)), rng.normal(size=4)
        check_grads(jax.jit(function), arguments, order=2)


def test_every_way_to_a_hessian(platform):
    def loss(normalize, x):
        return (normalize(x) ** 3 * np.arange(5)).sum()

    x = np.float32([1, -2, 0.5, 4, 3])
    exact = jax.jit(jax.hessian(functools.partial(loss, lambda x: (x - x.mean()) / x.std())))(x)
    ours = functools.partial(loss, jax.checkpoint(functools.partial(pynorm.jax.layer_norm, eps=0)))

    def by_linearize(x):
        return jax.vmap(jax.linearize(jax.grad(ours), x)[1])(jnp.eye(5))

    ways = [
        outer(inner(ours))
        for outer in (jax.jacfwd, jax.jacrev)
        for inner in (jax.jacfwd, jax.jacrev)
    ]
    for found in *jax.jit(lambda x: [way(x) for way in (*ways, by_linearize)])(x), ways[1](x):
        np.testing.assert_allclose(found, exact, atol=1e-5)


def test_first_derivatives_keep_their_bits_whatever_follows(platform):
    problem = Curved(SMOOTH)
    point = {name: problem.arrays[name] for name in problem.direction}
    alone = jax.jit(problem.first)(point)
    within, _ = jax.jit(lambda point: jax.jvp(problem.first, (point,), (point,)))(point)
    assert jax.tree.map(bits, within) == jax.tree.map(bits, alone)


def test_a_pullback_transposes_to_the_tangent(platform):
    """As JAX's iterative solvers ask of a Gauss-Newton product."""

    def forms(x, weight):
        y, total = pynorm.jax.add_rms_norm(x, x[::-1].astype("bfloat16"), weight)
        ranks = functools.partial(pynorm.jax.sync_batch_norm, axis_name="ranks", training=True)
        synchronized = jax.vmap(lambda x: ranks(x, weight), axis_name="ranks")(x)
        return y, total, synchronized, jax.vmap(pynorm.jax.layer_norm)(x)

    @jax.jit
    def both(point, direction):
        results, pullback = jax.vjp(forms, *point)
        (found,) = jax.linear_transpose(pullback, results)(direction)
        return found, jax.jvp(forms, point, direction)[1]

    rng = np.random.default_rng(0)
    pairs = [tuple(rng.standard_normal(s, np.float32) for s in [(2, 3, 4), 4]) for _ in range(2)]
    for found, exact in zip(*both(*pairs), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-5)
    with pytest.raises(ValueError, match="not linear in x"):
        jax.linear_transpose(pynorm.jax.layer_norm, pairs[0][0])(pairs[1][0])


def test_a_tangent_of_zeros_under_checkpoint(platform):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, tangents: (rounded(*x), jnp.zeros_like(*tangents)))
    x = np.float32([[1.2, 6.9]])
    gradient = jax.grad(jax.checkpoint(lambda x: (x * pynorm.jax.rms_norm(rounded(x))).sum()))(x)
    np.testing.assert_allclose(gradient, [[0.2, 1.4]], rtol=1e-6)


def test_quantizing_has_no_tangent():
    x = jnp.ones((2, 4))
    with pytest.raises(ValueError, match="quantizes has no derivative"):
        jax.jvp(functools.partial(pynorm.jax.quantized_rms_norm, dtype="int8"), (x,), (x,))


def synchronized(axis_name):
    problem = Curved(SMOOTH)
    problem.function = functools.partial(pynorm.jax.sync_batch_norm, axis_name=axis_name)
    return problem


def test_derivatives_outside_a_vmap_of_ranks_or_examples(platform):
    def over_samples(problem):
        def forward(arrays):
            own = {n: arrays[n][:, None] for n in ("x", "skip") if n in arrays}
            each = jax.vmap(lambda own: problem.forward(arrays | own)["y"], axis_name="ranks")
            return {"y": jax.checkpoint(each)(own)[:, 0]}

        return forward

    per_group = Case("group_norm", IMAGES, options={"num_groups": 2}, per_group=("weight",))
    problems = [synchronized("ranks"), Curved(per_group)]
    verify_together(problems, [*map(over_samples, problems)])


def test_third_derivatives_through_a_scan_of_ranks(platform):
    """A scan drops the rules of `custom_jvp` once it has been differentiated."""

    def formula(x):
        centred = x - jax.lax.pmean(x.mean(0), "ranks")
        return centred * jax.lax.rsqrt(jax.lax.pmean((centred**2).mean(0), "ranks") + 1e-5)

    x, dy = np.random.default_rng(0).standard_normal((2, 2, 3, 2), np.float32)

    def third(normalize):
        def function(x):
            def rank(x):
                return jax.lax.scan(lambda x, _: (normalize(x), None), x, length=1)[0]

            return jax.vmap(rank, axis_name="ranks")(x)

        for _ in range(3):
            function = jax.grad(lambda x, inner=function: (inner(x) * dy).sum())
        return jax.jit(function)(x)

    ours = functools.partial(pynorm.jax.sync_batch_norm, axis_name="ranks", training=True)
    np.testing.assert_allclose(third(ours), third(formula), atol=1e-4)


def test_derivatives_of_an_ensemble(platform):
    problem = Curved(SMOOTH)

    def forward(arrays):
        twice = jax.tree.map(lambda array: jnp.stack([2 * array, array]), arrays)
        return {"y": jax.vmap(problem.forward)(twice)["y"][1]}

    verify_together([problem], [forward])


@pytest.mark.parametrize("check_vma", [True, False])
def test_derivatives_outside_a_shard_map(check_vma):
    mesh, axes = mesh_of(outer=2, inner=2), ("outer", "inner")

    def shard_mapped(problem):
        return jax.shard_map(
            lambda arrays: {"y": problem.forward(arrays)["y"]},
            mesh=mesh,
            in_specs=(specs_of(problem.arrays, problem.arrays["x"], axes),),
            out_specs=PartitionSpec(axes),
            check_vma=check_vma,
        )

    problems = [synchronized(axes), Curved(Case("layer_norm", ROWS))]
    verify_together(problems, [*map(shard_mapped, problems)])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_derivatives_of_sharded_arrays(kind):
    mesh = mesh_of(kind, data=2, model=2)
    cases = [
        SMOOTH,
        Case("add_rms_norm", (4, 16)),
        Case("group_norm", IMAGES, options={"num_groups": 3}),
    ]
    problems = [Curved(case) for case in cases]
    with jax.set_mesh(mesh):
        verify_together(problems, arrays=[placed(p, mesh, "data", "model") for p in problems])
