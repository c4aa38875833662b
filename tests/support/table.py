"""The cases that every back end must pass."""

from support.cases import (
    ACTIVATIONS,
    CHANNEL_NORMS,
    DTYPES,
    FEATURE_NORMS,
    LAYOUTS,
    SMALL,
    Case,
    every_kernel,
)
from support.fused_cases import FUSED_CASES
from support.statistics_cases import STATISTICS_CASES


def _channel_norms(shape, layouts=("c", "channels_last"), **fields):
    return [
        case.but(layout=layout)
        for case in every_kernel(shape, **fields)
        for layout in layouts
        if case.operator in CHANNEL_NORMS and case.layout == "c"
    ]


DTYPE_CASES = [case for dtype in DTYPES for case in every_kernel((3, 10, 9, 13), dtype)]

MIXED_DTYPE_CASES = [
    case.but(other_dtype=other, parameter_dtype=parameter)
    for dtype, other, parameter in [
        ("bfloat16", "float32", "float32"),
        ("float16", "bfloat16", "float64"),
        ("float32", "float64", "float16"),
        ("float64", "float16", "bfloat16"),
    ]
    for case in every_kernel(SMALL, dtype)
]

LAYOUT_CASES = [
    case.but(layout=layout, other_layout=other)
    for layout, other in [*((name, None) for name in LAYOUTS), *(("c", name) for name in LAYOUTS)]
    for case in [
        Case("add_layer_norm", SMALL),
        Case("layer_norm", SMALL, options={"axis": 1}),
        Case("rms_norm", SMALL, options={"axis": (1, 2, 3)}),
        Case("group_norm", SMALL, options={"num_groups": 3}),
        Case("batch_norm", SMALL),
    ]
]

OPTION_CASES = [
    *(
        Case(operator, SMALL, options={"axis": axis})
        for operator in FEATURE_NORMS[:3]
        for axis in (0, 2, -3, (1, 2), (0, 2), (3, 1), (0, 1, 2, 3))
    ),
    *(
        case.but(parameters=parameters)
        for case in every_kernel(SMALL)
        for parameters in ((), ("weight",), ("bias",))
    ),
    *(
        Case(operator, SMALL, dtype, parameters=given, options={"weight_offset": offset})
        for operator in ("rms_norm", "add_rms_norm")
        for dtype, given, offset in [
            ("bfloat16", ("weight",), 1.0),
            ("float32", ("weight",), -0.3),
            ("float32", (), 5.0),
        ]
    ),
    *(
        Case("l2_normalize", SMALL, options={"axis": axis, "eps": eps, "eps_mode": mode})
        for axis in (1, 3)
        for eps in (0.0, 2.5)  # the second clamps some norms and not others
        for mode in ("add", "max")
    ),
    *(
        case.but(options={"activation": activation})
        for activation in ACTIVATIONS[1:]
        for dtype in DTYPES
        for case in _channel_norms(SMALL, dtype=dtype)
    ),
    *(
        case.but(options={"channel_axis": axis})
        for axis in (2, -1)
        for case in _channel_norms((3, 5, 4, 6), ["c"])
    ),
    *(
        Case("group_norm", shape, layout=layout, per_group=shared, options={"num_groups": groups})
        for shape, layout in [
            (SMALL, "c"),
            (SMALL, "channels_last"),
            ((1, 6, 9), "c"),
            ((9, 6), "c"),
        ]
        for groups, shared in [(1, ()), (6, ()), (2, ("weight", "bias")), (3, ("bias",))]
    ),
    *(
        Case("batch_norm", shape, layout=layout, options=options)
        for shape, layout in [(SMALL, "c"), (SMALL, "channels_last"), ((9, 5), "c")]
        for options in [
            *({"training": False, "activation": activation} for activation in ACTIVATIONS),
            {"momentum": 1.0, "unbiased": False},
            {"momentum": 0.0, "eps": 0.5},
        ]
    ),
]

# Each is cut up, or shared among threads, in a way of its own.
REGIME_CASES = [
    Case("layer_norm", (2500, 3)),
    Case("layer_norm", (700, 96), "float16"),
    Case("layer_norm", (37, 4099)),
    Case("add_layer_norm", (3, 40001), "bfloat16"),
    Case("rms_norm", (1, 70000), parameter_dtype="float16", options={"weight_offset": 1.0}),
    Case("rms_norm", (300, 1024), "bfloat16"),
    Case("l2_normalize", (9, 20000), "float64"),
    Case("layer_norm", (2, 3, 5000), options={"axis": 1}),
    Case("layer_norm", (2, 1500, 37), options={"axis": 1}),
    Case("add_rms_norm", (20000, 5), options={"axis": 0}),
    Case("add_layer_norm", (3000, 9, 3), options={"axis": 1}),
    Case("layer_norm", (50, 700, 2), "bfloat16", options={"axis": 1}),
    Case("layer_norm", (300, 14, 11), layout="cut_all", options={"axis": 1}),
    Case("l2_normalize", (900, 3, 44), "float16", options={"axis": 1}),
    Case("layer_norm", (30, 20, 8, 16), layout="cut_all"),
    Case("group_norm", (1, 4, 200, 201), options={"num_groups": 1}),
    Case("group_norm", (1, 4, 200, 201), layout="channels_last", options={"num_groups": 1}),
    Case("group_norm", (3, 40, 31, 33), layout="channels_last", options={"num_groups": 4}),
    Case("group_norm", (2, 2100, 3, 5), options={"num_groups": 1, "activation": "silu"}),
    Case("group_norm", (2, 2100, 5, 5), layout="channels_last", options={"num_groups": 3}),
    Case("group_norm", (70, 48, 3, 3), per_group=("weight",), options={"num_groups": 6}),
    Case("group_norm", (300, 250), options={"num_groups": 5, "activation": "relu"}),
    Case("group_norm", (3, 20000), options={"num_groups": 50}),
    Case("group_norm", (3, 9000), options={"num_groups": 2, "activation": "relu"}),
    Case("group_norm", (3, 8400, 2), per_group=("weight",), options={"num_groups": 2}),
    Case("group_norm", (2, 4100, 3), "bfloat16", "channels_last", options={"num_groups": 1}),
    Case("group_norm", (2, 8400, 2), extras=("skip",), options={"num_groups": 2}).varying(0, 1),
    Case("group_norm", (40, 256, 1), per_group=("bias",), options={"num_groups": 4}),
    Case("group_norm", (700, 8, 2, 2), layout="channels_last", options={"num_groups": 2}),
    Case("group_norm", (90, 6, 1, 3), "bfloat16", options={"num_groups": 2, "activation": "silu"}),
    Case("instance_norm", (50, 70, 5), options={"activation": "relu"}),
    Case("instance_norm", (37, 45, 3, 3), "float64", "channels_last"),
    Case("add_rms_norm", (3000, 2), "float16"),
    Case("add_layer_norm", (1100, 8), "float64"),
    Case("instance_norm", (5, 3, 101, 103), "float16", "channels_last"),
    Case("instance_norm", (40, 50, 7, 7), "bfloat16"),
    Case("batch_norm", (4, 3, 120, 121)),
    Case("batch_norm", (4, 3, 120, 121), layout="channels_last"),
    Case("batch_norm", (7, 1, 130, 99)),
    Case("batch_norm", (32, 70, 7, 7), options={"activation": "relu"}),
    Case("batch_norm", (500, 70, 2, 2)),
    Case("batch_norm", (900, 5, 3), "bfloat16"),
    Case("batch_norm", (300, 1100)),
    Case("batch_norm", (2, 30000), "float64"),
    Case("batch_norm", (6, 65, 17, 19), layout="channels_last", options={"training": False}),
    Case("batch_norm", (5, 4200, 3, 3), options={"training": False}),
    Case("batch_norm", (3, 5, 150, 151), options={"training": False}),
]

_HARD = (2, 8, 24, 25)

HARD_CASES = [
    *(
        Case("group_norm", (2, 8, 64, 64), "float32", "channels_last", mean, {"num_groups": 2})
        for mean in (1e3, 1e6)
    ),
    *(
        case
        for values in (1e3, -1e6, "outlier_first", "outlier_inside", "outlier_last", "ramp")
        for case in every_kernel(_HARD, values=values)
    ),
    *every_kernel(_HARD, "float64", values=1e6),
    *every_kernel(_HARD, "float16", values=1e3),
    *(
        case.but(parameter_dtype="float64")
        for dtype, values in [
            ("float32", "pm_1e30"),
            ("float32", "pm_3e38"),
            ("float32", "some_huge"),
            ("bfloat16", "pm_1e30"),
            ("float16", "pm_300"),
            ("float16", "pm_40000"),
        ]
        for case in every_kernel((2, 8, 6, 11), dtype, values=values)
    ),
    *(
        case.but(options={"activation": activation})
        for activation in ACTIVATIONS[1:]
        for case in _channel_norms(SMALL, values="pm_1e30")
    ),
    *(
        case.but(options={"eps": 0.0})
        for dtype in ("float32", "bfloat16")
        for case in every_kernel((2, 40, 6, 11), dtype, values="pm_1e-30")
    ),
    Case("batch_norm", (1, 2, 1024, 1024), layout="channels_last", values="uniform_100"),
    # A few statistics among many need a second pass, or float64.
    *(
        Case("layer_norm", shape, values=values, options={"axis": 1})
        for shape in [(2, 40, 995), (9, 13, 300), (200, 5, 7), (600, 5), (40, 90, 3)]
        for values in ("some_far", "some_huge")
    ),
    *(
        Case(operator, (20, 4, 7), values=values)
        for operator in ("rms_norm", "layer_norm", "instance_norm")
        for values in (1e6, "some_huge", "pm_1e30")
    ),
    Case("group_norm", (17, 16, 8), values="outlier_first", options={"num_groups": 1}),
    Case("l2_normalize", (40, 3), values="pm_1e-30", options={"eps": 0.0}),
    Case("batch_norm", (100, 995), values="some_far"),
    Case("instance_norm", (2, 65, 5, 3), layout="channels_last"),
    Case("instance_norm", (1, 2, 2, 2), other_layout="channels_last"),
    Case("layer_norm", (65537, 4)),
    *(Case("layer_norm", (2, width)) for width in (8193, 65537, 2**20)),
]

TABLE = [
    *DTYPE_CASES,
    *MIXED_DTYPE_CASES,
    *LAYOUT_CASES,
    *OPTION_CASES,
    *REGIME_CASES,
    *HARD_CASES,
    *FUSED_CASES,
    *STATISTICS_CASES,
]
