"""Random shapes, axes, strides, dtypes and options."""

import math

from cases import CHANNEL_NORMS, DTYPES, FEATURE_NORMS, LAYOUTS, Case, verify
from hypothesis import given, settings
from hypothesis import strategies as st


@st.composite
def shapes(draw, least_axes):
    shape = []
    for _ in range(draw(st.integers(least_axes, 5))):
        room = max(1, 20000 // math.prod(shape))
        shape.append(min(room, draw(st.integers(1, 9) | st.integers(1, 300))))
    return tuple(draw(st.permutations(shape)))


@st.composite
def cases(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    operator = pick(*FEATURE_NORMS, *CHANNEL_NORMS)
    shape = draw(shapes(2 if operator in CHANNEL_NORMS else 1))
    options, per_group = {"eps": pick(1e-5, 1e-12, 0.3)}, ()
    if operator in FEATURE_NORMS:
        axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
        options["axis"] = tuple(axis - pick(0, len(shape)) for axis in axes)
    else:
        options["channel_axis"] = draw(st.integers(1, len(shape) - 1)) - pick(0, len(shape))
        options["activation"] = pick(None, "relu", "silu")
        channels = shape[options["channel_axis"]]
    if operator.endswith("rms_norm"):
        options["weight_offset"] = pick(0.0, 1.0)
    elif operator == "l2_normalize":
        options["eps_mode"] = pick("add", "max")
    elif operator == "group_norm":
        options["num_groups"] = pick(*(n for n in range(1, channels + 1) if channels % n == 0))
        per_group = pick((), ("weight",), ("weight", "bias"))
    elif operator == "batch_norm":
        options["training"] = pick(True, False)
        options["unbiased"] = pick(True, False) and math.prod(shape) > channels
        options["momentum"] = pick(0.1, 1.0)
    return Case(
        operator,
        shape,
        dtype=pick(*DTYPES),
        layout=pick(*LAYOUTS),
        values=pick(0.0, 2.0, -500.0, "outlier_inside", "uniform_100"),
        options=options,
        parameters=pick(("weight", "bias"), ("weight",), ("bias",), ()),
        per_group=per_group,
        other_dtype=pick(None, None, *DTYPES),
        other_layout=pick(None, *LAYOUTS),
        parameter_dtype=pick(None, *DTYPES),
        seed=draw(st.integers(0, 1000)),
    )


# By name, since importing PyTorch's test utilities loads a profile of theirs.
@settings(settings.get_profile("seeded"), max_examples=300)
@given(case=cases())
def test_any_call_is_within_bounds(backend, case):
    verify(backend, *case.build())
