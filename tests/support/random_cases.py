"""Cases of any shape, axes, strides, dtypes and options."""

import itertools
import math

from support.cases import (
    ACTIVATIONS,
    CHANNEL_NORMS,
    DTYPES,
    FEATURE_NORMS,
    LAYOUTS,
    QUANTIZED_DTYPES,
    QUANTIZED_NORMS,
    Case,
)
from support.statistics_cases import with_given_stats


def random_case(rng, most_values):
    """Drawn from a `random.Random`. About half are of a fused form."""
    operator = rng.choice([*FEATURE_NORMS, *CHANNEL_NORMS, "gated_rms_norm", *QUANTIZED_NORMS])
    shape = []
    for _ in range(rng.randint(2 if operator in CHANNEL_NORMS else 1, 5)):
        longest = min(rng.choice([9, 300]), most_values // math.prod(shape))
        shape.append(rng.randint(1, max(1, longest)))
    rng.shuffle(shape)

    def pick(*choices):
        return rng.choice(choices)

    case = Case(
        operator,
        tuple(shape),
        dtype=pick(*DTYPES),
        layout=pick(*LAYOUTS),
        values=pick(0.0, 2.0, -500.0, "outlier_inside", "uniform_100"),
        options={"eps": pick(1e-5, 1e-12, 0.3)},
        parameters=pick(("weight", "bias"), ("weight",), ("bias",), ()),
        other_dtype=pick(None, None, *DTYPES),
        other_layout=pick(None, *LAYOUTS),
        parameter_dtype=pick(None, *DTYPES),
        seed=rng.randrange(1000),
    )
    case = (_channel_norm if operator in CHANNEL_NORMS else _feature_norm)(case, rng, pick)
    if operator not in ("l2_normalize", "batch_norm"):
        case = case.but(options={"weight_offset": pick(0.0, 1.0)})
    if operator not in ("l2_normalize", "gated_rms_norm"):
        activation, slope = pick(None, *ACTIVATIONS), pick(0.01, 0.2, 2.0)
        case = case.but(options={"activation": activation, "negative_slope": slope})
    if operator not in QUANTIZED_NORMS and rng.random() < 0.25:
        case = case.but(options={"dtype": pick(*DTYPES)})
    is_plain = operator in (*FEATURE_NORMS[:3], *CHANNEL_NORMS)
    return _controlled(case, rng, pick) if is_plain and rng.random() < 0.4 else case


def _controlled(case, rng, pick):
    """With a mask, segments, given statistics, or several of those."""
    if case.operator in CHANNEL_NORMS[:2] and rng.random() < 0.3:
        channels = case.shape[case.options["channel_axis"]]
        total = math.prod(case.shape) // channels
        cuts = sorted(rng.randint(0, total) for _ in range(pick(0, 3, 40)))
        lengths = tuple(b - a for a, b in itertools.pairwise([0, *cuts, total]))
        case = case.but(shape=(total, channels), lengths=lengths, options={"channel_axis": 1})
        case = case.but(weight_axes=None, bias_axes=None)
    if rng.random() < 0.7:
        axes = tuple(axis for axis in range(len(case.shape)) if rng.random() < 0.6)
        case = case.but(where_axes=axes, where_layout=pick("c", *LAYOUTS))
    return with_given_stats(case) if rng.random() < 0.2 else case


def _divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]


def _sometimes_broadcast(case, rng, axes):
    """Each parameter by itself, along any of `axes`."""
    if rng.random() < 0.7:
        return case
    drawn = [tuple(axis for axis in axes if rng.random() < 0.6) for _ in range(2)]
    weight_axes, bias_axes = rng.choice([drawn, drawn[:1] * 2, (drawn[0], None), (None, drawn[1])])
    layout = rng.choice(["c", "cut_rows", "fortran", "stepped", "reversed"])
    return case.but(weight_axes=weight_axes, bias_axes=bias_axes, parameter_layout=layout)


def _feature_norm(case, rng, pick):
    operator, ndim, options, extras = case.operator, len(case.shape), {}, ()
    if operator in QUANTIZED_NORMS:
        options["dtype"] = pick(*QUANTIZED_DTYPES)
        options |= pick({}, {"block": pick(*_divisors(case.shape[-1]))}, {"scale": 0.02})
        extras = pick((), ("residual",))
    else:
        axes = rng.sample(range(ndim), rng.randint(1, ndim))
        options["axis"] = tuple(axis - pick(0, ndim) for axis in axes)
    if operator.startswith("add_") or extras:
        options["total_dtype"] = pick(None, None, *DTYPES)
    if operator == "gated_rms_norm":
        options |= {"activation": pick("silu", "sigmoid"), "gate_first": pick(False, True)}
    elif operator == "l2_normalize":
        options["eps_mode"] = pick("add", "max")
    elif "rms" in operator:
        extras += pick((), (), ("bias",))
    case = case.but(options=options, extras=extras)
    has_other_axes = len(options.get("axis", [-1])) < ndim
    return _sometimes_broadcast(case, rng, range(ndim)) if has_other_axes else case


def _channel_norm(case, rng, pick):
    ndim, per_group = len(case.shape), ()
    axis = rng.randrange(1, ndim)
    options = {"channel_axis": axis - pick(0, ndim)}
    if case.operator == "group_norm":
        options["num_groups"] = pick(*_divisors(case.shape[axis]))
        per_group = pick((), ("weight",), ("weight", "bias"))
    elif case.operator == "batch_norm":
        options["training"] = pick(True, False)
        options["unbiased"] = pick(True, False) and math.prod(case.shape) > case.shape[axis]
        options["momentum"] = pick(0.1, 1.0)
    case = case.but(options=options, per_group=per_group, extras=pick((), (), ("skip",)))
    return _sometimes_broadcast(case, rng, [axis] if case.operator == "batch_norm" else [0, axis])
