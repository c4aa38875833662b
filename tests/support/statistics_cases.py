"""The cases of `where`, `segments` and `stats`, which the general kernels take."""

from support.cases import ACTIVATIONS, CHANNEL_NORMS, DTYPES, LAYOUTS, SMALL, Case, every_kernel

EVERY_AXIS = (0, 1, 2, 3)
LENGTHS = (5, 0, 1, 37, 2, 0)


def plain_kernels(shape, dtype="float32", **fields):
    return [c for c in every_kernel(shape, dtype, **fields) if not c.operator.startswith("add_")]


def packed(lengths, channels, groups=None, **fields):
    """Group norm of segments, or without `groups` instance norm."""
    case = Case("instance_norm", (sum(lengths), channels), lengths=tuple(lengths), **fields)
    return case.but(operator="group_norm", options={"num_groups": groups}) if groups else case


def with_given_stats(case):
    options = {"training": False} if case.operator == "batch_norm" else {}
    return case.but(given_stats=True, options=options)


_SOME = [
    Case("layer_norm", SMALL),
    Case("rms_norm", SMALL, extras=("bias",), options={"axis": (0, 2)}),
    Case("group_norm", SMALL, extras=("skip",), options={"num_groups": 3}),
    Case("batch_norm", SMALL, layout="channels_last"),
]
_WIDE = (2, 34, 3, 35)  # whole blocks of vectors and a rest, along and across

_MASKED = [
    *(c for dtype in DTYPES for c in plain_kernels(_WIDE, dtype, where_axes=EVERY_AXIS)),
    *(c for axes in [(), (0, 3), (1,), (0, 2)] for c in plain_kernels(_WIDE, where_axes=axes)),
    *(
        case.but(where_axes=(0, 2, 3), **{field: layout})
        for case in _SOME
        for field in ("layout", "where_layout")
        for layout in LAYOUTS
    ),
    *(
        case.but(shape=_WIDE, dtype=dtype, where_axes=(0, 3), options=options)
        for case in (_SOME[0], _SOME[2].but(options={"num_groups": 2}))
        for dtype in ("float32", "float64")
        for options in ({"activation": name, "negative_slope": -0.3} for name in ACTIVATIONS[1:])
    ),
    *(
        case.but(
            where_axes=(2, 3),
            dtype="bfloat16",
            other_dtype="float64",
            other_layout="fortran",
            parameter_dtype="float16",
            options={"dtype": "float32"},
        )
        for case in _SOME
    ),
    *(
        _SOME[0].but(where_axes=(1, 3), weight_axes=weight, bias_axes=bias, options={"axis": axis})
        for weight, bias in [((0, 3), (1,)), (EVERY_AXIS, ()), ((0, 1), (0, 1))]
        for axis in (3, (1, 2))
    ),
    _SOME[2].but(where_axes=(3,), options={"weight_offset": 1.0}).varying(0, 1),
    _SOME[2].but(where_axes=(3,), weight_axes=(0,), per_group=("bias",)),
    _SOME[2].but(where_axes=(3,), parameters=()),
    _SOME[3].but(where_axes=(0, 3), options={"training": False}),
    _SOME[3].but(where_axes=(1,), options={"unbiased": False, "momentum": 1.0}),
    Case("batch_norm", (2, 40), where_axes=(0, 1)),  # channels with no value, one and two
    Case("l2_normalize", SMALL, where_axes=EVERY_AXIS, options={"eps": 2.0, "eps_mode": "max"}),
    Case("layer_norm", (50,), where_axes=(0,)),
    Case("group_norm", (9, 12), where_axes=(0, 1), options={"num_groups": 3}),
    Case("instance_norm", (9, 1, 1), where_axes=(0,)),
]

_SEGMENTED = [
    *(packed(LENGTHS, 38, groups, dtype=dtype) for groups in (None, 1, 2) for dtype in DTYPES),
    *(packed(LENGTHS, 6, 3, layout=layout) for layout in LAYOUTS),
    packed(LENGTHS, 6, 3, per_group=("weight", "bias")),
    packed(LENGTHS, 6, 2, extras=("skip",), where_axes=(0,), options={"activation": "silu"}),
    packed(LENGTHS, 6, where_axes=(0, 1), options={"activation": "relu"}).varying(1),
    packed(LENGTHS, 1),
    packed((1,), 5),
    packed((0, 0), 5),
]

_GIVEN = [
    *map(with_given_stats, plain_kernels(_WIDE)),
    *(
        with_given_stats(case.but(dtype="float16", where_axes=(3,), options={"activation": "relu"}))
        for case in _SOME
    ),
    *(with_given_stats(case.but(layout="cut_all")) for case in _SOME),
    with_given_stats(packed(LENGTHS, 6, 2)),
]

_HARD = [
    *(
        case.but(where_axes=EVERY_AXIS, parameter_dtype="float64", options={"eps": eps})
        for dtype, values, eps in [
            ("float32", -1e6, 1e-5),
            ("float32", "outlier_first", 1e-5),
            ("float32", "pm_3e38", 1e-5),
            ("float32", "pm_1e-30", 0.0),
            ("float16", "pm_40000", 1e-5),
            ("float64", 1e6, 1e-5),
            ("float64", "outlier_first", 1e-5),
        ]
        for case in plain_kernels((2, 40, 6, 7), dtype, values=values)
        if case.operator in ("layer_norm", *CHANNEL_NORMS[::2]) or "pm" in str(values)
    ),
    *(
        packed((30, 900, 0, 41), 8, groups, dtype=dtype, values=values)
        for groups in (None, 2)
        for dtype in ("float32", "float64")
        for values in (1e6, "ramp", "outlier_inside")
    ),
]

# Each is cut up, or shared among threads, in a way of its own.
STATISTICS_REGIME_CASES = [
    Case("layer_norm", (1500, 40), where_axes=(0, 1)),
    Case("layer_norm", (2, 70001), values="ramp", where_axes=(1,)),
    Case("layer_norm", (9000, 9), where_axes=(0, 1), options={"axis": 0}),
    Case("rms_norm", (2, 20, 2100), "bfloat16", where_axes=(0, 1), options={"axis": 1}),
    Case("batch_norm", (40, 3, 900), where_axes=(0, 2), options={"activation": "silu"}),
    Case("batch_norm", (900, 20, 4), where_axes=(0, 2)),
    Case("group_norm", (1, 4, 150, 151), where_axes=(2,), options={"num_groups": 1}),
    Case("group_norm", (2, 2100, 15), "float32", "channels_last", 1e3, {"num_groups": 3}).but(
        where_axes=(0, 2)
    ),
    with_given_stats(Case("group_norm", (1, 4, 150, 151), options={"num_groups": 2})),
    packed((3, *[1, 2, 0] * 150, 9000, *[4] * 40), 8),
    packed((700, 0, 2500, 900), 16, 2, values="ramp", where_axes=(0,)),
    packed((3, 40, 1), 1500, 3),
]

STATISTICS_REPEATS = [*_HARD, *STATISTICS_REGIME_CASES]  # no new use of the arguments
STATISTICS_CASES = [*_MASKED, *_SEGMENTED, *_GIVEN, *STATISTICS_REPEATS]
