"""A call described in one line, and how to check it on any back end."""

import dataclasses
import typing
import zlib

import ml_dtypes
import numpy as np

from pynorm import Stats, reference
from pynorm._binding._results import Activation
from pynorm._verify import _accuracy

DTYPES = ("float32", "float64", "float16", "bfloat16")
FEATURE_NORMS = ("layer_norm", "rms_norm", "l2_normalize", "add_layer_norm", "add_rms_norm")
CHANNEL_NORMS = ("group_norm", "instance_norm", "batch_norm")
QUANTIZED_NORMS = ("quantized_layer_norm", "quantized_rms_norm")
QUANTIZED_DTYPES = ("int8", "float8_e4m3fn")
ACTIVATIONS = (None, *typing.get_args(typing.get_args(Activation)[0]))
SMALL = (2, 6, 5, 7)
assert np.dtype("bfloat16") == ml_dtypes.bfloat16  # importing it teaches NumPy the name


def _in_order(values, order):
    return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))


def _within(values, shape, index):
    """The values as a view of a larger array, whose other elements are NaN if they can be."""
    view = np.full(shape, -128 if values.dtype == "int8" else np.nan, values.dtype)[index]
    view[...] = values
    return view


def _flat_within(values, skip):
    return _within(values.ravel(), values.size + skip, slice(skip, None)).reshape(values.shape)


# Each stores the same values another way, but for "broadcast", which repeats the first sample.
LAYOUTS = {
    "c": lambda v: v,
    "fortran": np.asfortranarray,
    "channels_last": lambda v: _in_order(v, (0, *range(2, v.ndim), 1)) if v.ndim > 2 else v,
    "swapped": lambda v: _in_order(v, (1, 0, *range(2, v.ndim))) if v.ndim > 1 else v,
    "cut_rows": lambda v: _within(v, (*v.shape[:-1], v.shape[-1] + 5), np.s_[..., 2:-3]),
    "cut_all": lambda v: _within(v, [n + 1 for n in v.shape], (slice(1, None),) * v.ndim),
    "stepped": lambda v: _within(v, (*v.shape[:-1], 2 * v.shape[-1]), np.s_[..., ::2]),
    "reversed": lambda v: np.flip(np.flip(v).copy()),
    "reversed_rows": lambda v: v[::-1].copy()[::-1],
    "one_in": lambda v: _flat_within(v, 1),
    "broadcast": lambda v: np.broadcast_to(v[:1], v.shape),
}


def _outlier(place):
    def values(rng, shape):
        x = rng.normal(size=shape)
        x.flat[int(place * (x.size - 1))] = 1e4
        return x

    return values


def _signs(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


# The values of x. Those in a Case may also be a number, which is a mean under unit noise.
VALUES = {
    "outlier_first": _outlier(0),
    "outlier_inside": _outlier(0.37),
    "outlier_last": _outlier(1),
    "constant": lambda rng, shape: np.full(shape, 1234.567),
    "zeros": lambda rng, shape: np.zeros(shape),
    "uniform_100": lambda rng, shape: rng.uniform(100, 101, shape),
    "ramp": lambda rng, shape: np.linspace(-3000, 9000, np.prod(shape)).reshape(shape),
    "pm_300": lambda rng, shape: 300 * _signs(rng, shape),
    "pm_40000": lambda rng, shape: 40000 * _signs(rng, shape),
    "pm_1e30": lambda rng, shape: 1e30 * _signs(rng, shape),
    "pm_3e38": lambda rng, shape: 3e38 * _signs(rng, shape),
    "pm_1e-30": lambda rng, shape: 1e-30 * _signs(rng, shape),
    "some_far": lambda rng, shape: rng.normal(size=shape) + 1e4 * (rng.random(shape[-1]) < 0.01),
    "some_huge": lambda rng, shape: rng.normal(size=shape) * 1e25 ** (rng.random(shape) < 0.002),
}


@dataclasses.dataclass
class Case:
    operator: str
    shape: tuple
    dtype: str = "float32"
    layout: str = "c"
    values: object = 0.25
    options: dict = dataclasses.field(default_factory=dict)
    parameters: tuple = ("weight", "bias")  # those that the operator has
    per_group: tuple = ()  # parameters of group norm with one value per group
    other_dtype: str | None = None  # of dy and every other array of x's shape
    other_layout: str | None = None
    parameter_dtype: str | None = None
    seed: int = 0
    extras: tuple = ()  # optional arrays: "skip", an RMS norm's "bias", a quantized "residual"
    weight_axes: tuple | None = None  # makes it broadcast: the axes of x that it varies along
    bias_axes: tuple | None = None
    parameter_layout: str = "c"
    where_axes: tuple | None = None  # gives it a mask: the axes of x that it varies along
    where_layout: str = "c"
    lengths: tuple | None = None  # of segments
    given_stats: bool = False

    def __str__(self):
        fields = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return "-".join(str(getattr(self, f.name)) for f in fields).replace(" ", "")

    def but(self, **changes):
        changes["options"] = self.options | changes.get("options", {})
        return dataclasses.replace(self, **changes)

    def varying(self, *axes):
        """With both parameters broadcast, and varying along these axes of x."""
        return self.but(weight_axes=axes, bias_axes=axes)

    def build(self):
        """The operator's name, its arguments, dy and dtotal."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        x = VALUES.get(self.values, lambda rng, s: rng.normal(self.values, 1, s))(rng, self.shape)
        arguments = {"x": LAYOUTS[self.layout](x.astype(self.dtype)), **self.options}

        def other(option=None):
            dtype = self.other_dtype or self.options.get(option) or self.dtype
            values = rng.normal(0.1, 1, self.shape).astype(dtype if dtype in DTYPES else self.dtype)
            return LAYOUTS[self.other_layout or self.layout](values)

        def parameter(name, values):
            values = values.astype(self.parameter_dtype or self.dtype)
            arguments[name] = LAYOUTS[self.parameter_layout](values)

        own = 0 if self.operator == "l2_normalize" else 1 if "rms" in self.operator else 2
        for name in "weight", "bias":
            if name in self.extras or (
                name in self.parameters and name in ("weight", "bias")[:own]
            ):
                parameter(name, rng.normal(name == "weight", 0.5, self._parameter_shape(name)))
        if self.operator == "batch_norm":
            arguments.setdefault("training", True)
            parameter("running_mean", rng.normal(size=self._parameter_shape("running_mean")))
            parameter("running_var", rng.uniform(0.5, 2, self._parameter_shape("running_var")))
        adds = self.operator.startswith("add_")
        if adds or "residual" in self.extras:
            arguments["residual"] = other("total_dtype")
        if "skip" in self.extras:
            arguments["skip"] = other()
        if self.operator == "gated_rms_norm":
            arguments["gate"] = other()
        dy, dtotal = other("dtype"), other("total_dtype") if adds else None
        self._control_statistics(rng, arguments, dy)
        return self.operator, arguments, dy, dtotal

    def _control_statistics(self, rng, arguments, dy):
        """What a mask leaves out is NaN, unless the layout repeats it."""
        if self.lengths is not None:
            arguments["segments"] = np.cumsum([0, *self.lengths])
        if self.given_stats:
            found = reference.moments(
                getattr(reference, self.operator),
                arguments["x"],
                **{n: v for n, v in arguments.items() if n != "x" and "running_" not in n},
            ).stats
            arguments["stats"] = Stats(
                *(v if v is None else np.array(v * 1.01, "f8") for v in found)
            )
        if self.where_axes is None:
            return
        shape = [n if axis in self.where_axes else 1 for axis, n in enumerate(self.shape)]
        where = rng.random(shape[min(self.where_axes, default=len(shape) - 1) :]) < 0.7
        arguments["where"] = where = LAYOUTS[self.where_layout](where)
        for array in arguments["x"], dy, arguments.get("skip"):
            if array is not None and array.flags.writeable:
                array[np.broadcast_to(~where, self.shape)] = np.nan

    def _parameter_shape(self, name):
        if self.operator in CHANNEL_NORMS:
            own = [self.options.get("channel_axis", 1)]
        else:
            own = sorted(np.atleast_1d(self.options.get("axis", -1)) % len(self.shape))
        if (axes := getattr(self, f"{name}_axes", None)) is not None:
            first = min(*axes, len(self.shape) - len(own) - 1, len(self.shape))
            return tuple(n if a in axes else 1 for a, n in enumerate(self.shape))[first:]
        if name in self.per_group:
            return (self.options["num_groups"],)
        return tuple(self.shape[axis] for axis in own)


def run(backend, operator, arguments, dy, dtotal=None):
    """Every result of the forward and backward calls, by name, as NumPy arrays."""
    return _accuracy.run(operator, arguments, dy, dtotal, backend.upload, backend.download)


def dtypes_of(operator, arguments):
    """Every result that `run` must give, with its dtype."""
    given = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    x = given["x"].dtype
    dtypes = {"y": arguments.get("dtype") or x, "rstd": "float64"}
    dtypes |= {name: given[name].dtype for name in given if name.startswith("running_")}
    if "rms" not in operator and operator != "l2_normalize":
        dtypes["mean"] = "float64"
    if "residual" in given:
        dtypes["total"] = arguments.get("total_dtype") or x
    if operator not in QUANTIZED_NORMS:
        dtypes["dx"] = dtypes.get("total", x)
        for name in given.keys() & {"weight", "bias", "skip", "gate"}:
            dtypes[f"d{name}"] = given[name].dtype
    elif arguments.get("scale") is None:
        dtypes["scale"] = "float32"
    return {name: np.dtype(dtype) for name, dtype in dtypes.items()}


def verify(backend, operator, arguments, dy, dtotal=None):
    """As `run`, after asserting that each result has the right dtype and is within its bound."""
    results = run(backend, operator, arguments, dy, dtotal)
    assert {name: result.dtype for name, result in results.items()} == dtypes_of(
        operator, arguments
    )
    findings = _accuracy.judge(operator, arguments, dy, dtotal, results)
    assert not {name: found for name, found in findings.items() if not found.error <= found.bound}
    return results


def bits(array):
    return np.ascontiguousarray(array).tobytes()


def every_kernel(shape, dtype="float32", **fields):
    """Each operator on an (N, C, H, W) array with an even C, reduced along and across memory."""
    base = Case("", shape, dtype, **fields)
    cases = [
        base.but(operator=operator, options={"axis": axis})
        for operator in FEATURE_NORMS
        for axis in ((2, 3), 1)
    ]
    for layout in "c", "channels_last":
        cases += [
            base.but(operator="group_norm", layout=layout, options={"num_groups": 2}),
            base.but(operator="instance_norm", layout=layout),
            base.but(operator="batch_norm", layout=layout),
        ]
    return cases


def every_form(shape, dtype="float32", **fields):
    """Each fused form on an (N, C, H, W) array with an even C, reduced along and across memory."""
    base = Case("", shape, dtype, **fields)
    mixed = "bfloat16" if dtype == "float32" else "float32"

    def case(operator, *extras, **options):
        return base.but(operator=operator, extras=extras, options=options)

    cases = [
        case("layer_norm", weight_offset=1.0).varying(0, 3).but(parameter_layout="cut_rows"),
        case("layer_norm").varying(0, 1, 2, 3),
        case("rms_norm", "bias").varying(2, 3),
        case("layer_norm", axis=1, dtype=mixed).varying(0, 1),
        case("rms_norm", axis=1, activation="silu"),
        case("add_layer_norm", activation="leaky_relu", negative_slope=0.2).varying(0, 3),
        case("layer_norm", activation="gelu").varying(0, 1, 2),
        case("add_rms_norm", total_dtype=mixed),
        case("add_layer_norm", axis=1, total_dtype=mixed),
        case("gated_rms_norm").but(other_layout="cut_rows"),
        case("gated_rms_norm", gate_first=True, dtype=mixed),
        case("gated_rms_norm", axis=1, activation="sigmoid"),
        case("gated_rms_norm", axis=1, gate_first=True),
        case("quantized_rms_norm", dtype="int8"),
        case("quantized_rms_norm", dtype="float8_e4m3fn", activation="silu"),
        case("quantized_layer_norm", "residual", dtype="float8_e4m3fn"),
    ]
    channel_norms = [
        case("group_norm", num_groups=2, weight_offset=1.0, activation="silu").varying(0, 1),
        case("instance_norm", "skip", activation="gelu", dtype=mixed),
        case("instance_norm", activation="leaky_relu"),
        case("batch_norm", "skip", activation="relu"),
    ]
    return cases + [
        each.but(layout=way) for way in ("c", "channels_last") for each in channel_norms
    ]
