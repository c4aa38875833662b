"""The shared cases, as JAX's transformations take them."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support.cases import Case, dtypes_of
from support.statistics_cases import packed

import pynorm.jax
from pynorm._verify import _accuracy

LEARNED = ("x", "weight", "bias", "residual", "skip", "gate")
RUNNING = ("running_mean", "running_var")
ROWS, IMAGES = (4, 3, 16), (4, 6, 2, 5)

# Every operator and fused form, and each way in which a parameter meets x.
FORMS = [
    Case("layer_norm", ROWS),
    Case("layer_norm", ROWS, options={"axis": (1, 2), "weight_offset": 1.0}),
    Case("layer_norm", ROWS).varying(0, 2),
    Case("rms_norm", ROWS, options={"axis": 1}, extras=("bias",)),
    Case("rms_norm", ROWS, options={"axis": 1, "activation": "silu"}),
    Case("add_layer_norm", ROWS, options={"activation": "leaky_relu", "negative_slope": 0.2}),
    Case("l2_normalize", ROWS),
    Case("add_rms_norm", ROWS, "bfloat16", options={"total_dtype": "float32"}),
    Case("gated_rms_norm", ROWS).varying(1, 2),
    Case("quantized_rms_norm", ROWS, options={"dtype": "int8", "block": 8}, extras=("residual",)),
    Case("quantized_layer_norm", ROWS, options={"dtype": "float8_e4m3fn", "scale": 0.25}),
    Case("group_norm", IMAGES, options={"num_groups": 3, "activation": "silu"}).varying(0, 1),
    Case("group_norm", IMAGES, options={"num_groups": 2}, per_group=("weight",)),
    Case("instance_norm", IMAGES, options={"channel_axis": -1}),
    Case("batch_norm", IMAGES, options={"activation": "relu"}, extras=("skip",)),
    Case("batch_norm", IMAGES, options={"training": False}),
]

# Each way in which a mask or offsets meet x. What a mask leaves out is NaN in x, dy and skip.
SELECTIONS = [
    Case("layer_norm", ROWS, options={"activation": "silu"}, where_axes=(1, 2)),
    Case("l2_normalize", ROWS, where_axes=(0, 2)),
    Case("group_norm", IMAGES, options={"num_groups": 2, "eps": 0.0}, where_axes=(0, 1, 3)),
    Case("batch_norm", IMAGES, options={"activation": "silu"}, extras=("skip",), where_axes=(0, 3)),
    Case("batch_norm", IMAGES, options={"training": False}, where_axes=(1, 2)),
    packed((3, 0, 0, 0, 5, 0, 0, 0), 6),  # as many segments as rows
    packed((7, 0, 5), 6, 2, where_axes=(0, 1)),
]


class Problem:
    """A case as a function of one dict, which has its arrays, dy and any dtotal."""

    def __init__(self, case):
        self.case = case
        self.operator, arguments, dy, dtotal = case.build()
        self.function = getattr(pynorm.jax, self.operator)
        self.arrays = {n: v for n, v in arguments.items() if isinstance(v, np.ndarray)}
        self.options = {n: v for n, v in arguments.items() if n not in self.arrays}
        self.is_quantized = self.operator.startswith("quantized_")
        # A cotangent has the dtype of its result.
        if not self.is_quantized:
            self.arrays["dy"] = dy.astype(self.options.get("dtype") or case.dtype)
        if dtotal is not None:
            self.arrays["dtotal"] = dtotal.astype(self.options.get("total_dtype") or case.dtype)

    def forward(self, arrays):
        inputs = {name: array for name, array in arrays.items() if name not in ("dy", "dtotal")}
        results = self.function(**inputs, **self.options)
        names = ["y", "scale", "total"] if self.is_quantized else ["y", "total"]
        if self.operator == "batch_norm":
            names = ["y", *RUNNING]
        named = dict(zip(names, results if isinstance(results, tuple) else [results], strict=False))
        return {name: array for name, array in named.items() if name not in self.options}

    def step(self, arrays, forward=None):
        """The results and gradients, by the names that the judge knows."""
        forward = forward or self.forward
        if self.is_quantized:
            return forward(arrays)

        def differentiated(learned):
            results = forward(arrays | learned)
            return {f"d{n}": results[n] for n in ("y", "total") if n in results}, results

        learned = {name: arrays[name] for name in LEARNED if name in arrays}
        outputs, pullback, results = jax.vjp(differentiated, learned, has_aux=True)
        (gradients,) = pullback({name: arrays[name] for name in outputs})
        return results | {f"d{name}": gradient for name, gradient in gradients.items()}

    def verify(self, results, arrays=None):
        """Asserts that the results of these arrays have their dtypes and are within our bounds."""
        arguments = {**(arrays or self.arrays), **self.options}
        dy, dtotal = arguments.pop("dy", None), arguments.pop("dtotal", None)
        results = {name: np.asarray(array) for name, array in results.items()}
        dtypes = dtypes_of(self.operator, arguments)
        dtypes |= {
            f"d{n}": arguments[n].dtype for n in LEARNED if n in arguments and "dx" in dtypes
        }
        unreturned = ["mean", "rstd", *(() if self.options.get("training") else RUNNING)]
        dtypes = {name: dtype for name, dtype in dtypes.items() if name not in unreturned}
        assert {name: array.dtype for name, array in results.items()} == dtypes, str(self.case)
        judged = [results]
        if "dresidual" in results:
            dresidual = results.pop("dresidual")
            judged.append({"dx": dresidual, "total": results["total"]})
        for each in judged:
            findings = _accuracy.judge(self.operator, arguments, dy, dtotal, each)
            missed = {name: f for name, f in findings.items() if not f.error <= f.bound}
            assert not missed, f"{self.case}: {missed}"


def calls_in(function, *arguments):
    """The `Call` of each of our primitives in the function's trace."""
    equations = jax.make_jaxpr(function)(*arguments).eqns
    return [each.params["call"] for each in equations if each.primitive.name == "pynorm"]


def verify_ranks_of_a_vmap():
    """With the gradient taken outside, where the axis has its name no longer."""
    problem = Problem(Case("batch_norm", IMAGES, values=1e6, options={"activation": "silu"}))
    problem.function = functools.partial(pynorm.jax.sync_batch_norm, axis_name="ranks")

    def forward(arrays):
        x = arrays["x"].reshape(2, 2, *IMAGES[1:])
        results = jax.vmap(
            lambda own: problem.forward(arrays | {"x": own}),
            out_axes={"y": 0, **dict.fromkeys(RUNNING)},
            axis_name="ranks",
        )(x)
        return results | {"y": results["y"].reshape(IMAGES)}

    problem.verify(problem.step(problem.arrays, forward))


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")
    return jax.make_mesh((*sizes.values(),), (*sizes,), (kind,) * len(sizes), devices=devices)


def specs_of(arrays, x, *spec):
    """What has x's axes is split as x is."""

    def of(array):
        if array.ndim != x.ndim:
            return PartitionSpec()
        return PartitionSpec(*(s if array.shape[a] > 1 else None for a, s in enumerate(spec)))

    return jax.tree.map(of, arrays)


def placed(problem, mesh, *spec):
    specs = specs_of(problem.arrays, problem.arrays["x"], *spec)
    return {n: jax.device_put(a, NamedSharding(mesh, specs[n])) for n, a in problem.arrays.items()}
