"""The fused forms' part of the table."""

import itertools

from support.cases import (
    ACTIVATIONS,
    DTYPES,
    LAYOUTS,
    QUANTIZED_DTYPES,
    QUANTIZED_NORMS,
    SMALL,
    Case,
    every_form,
    every_kernel,
)

_BOTH_LAYOUTS = ("c", "channels_last")
_SKIP = {"extras": ("skip",)}


def _case(operator, shape, dtype="float32", /, layout="c", extras=(), **options):
    return Case(operator, shape, dtype, layout, options=options, extras=extras)


# Rows of 48 fill whole packs and vectors; those of 13 do not.
FORM_CASES = [
    *(case for dtype in DTYPES for case in every_form((3, 10, 9, 13), dtype)),
    *(case for dtype in ("float32", "bfloat16") for case in every_form((2, 16, 4, 48), dtype)),
]

RESULT_DTYPE_CASES = [
    *(
        case.but(options={"dtype": result}, parameter_dtype="float32")
        for dtype, result in [("bfloat16", "float32"), ("float32", "float16")]
        for case in every_kernel((2, 8, 5, 8), dtype)
    ),
    *(
        case
        for dtype, result in itertools.permutations(DTYPES, 2)
        for case in [
            _case("add_layer_norm", (5, 40), dtype, total_dtype=result),
            _case("add_rms_norm", (5, 40), dtype, dtype=result),
            _case("group_norm", SMALL, dtype, num_groups=2, activation="relu", dtype=result),
        ]
    ),
    # A 16-bit branch that joins a float32 stream, and the reverse.
    *(
        case.but(dtype=dtype, other_dtype=other)
        for dtype, other in [("bfloat16", "float32"), ("float32", "float16")]
        for case in every_form((2, 8, 5, 8))
        if {"skip", "residual"} & {*case.extras} or case.operator == "gated_rms_norm"
    ),
]

BROADCAST_CASES = [
    *(
        _case(operator, SMALL, axis=axis).varying(*varying)
        for operator, axis, varying in [
            ("layer_norm", -1, (3,)),
            ("layer_norm", -1, ()),  # one value
            ("layer_norm", -1, (0, 1, 2)),  # one for each row
            ("layer_norm", -1, (0, 2, 3)),  # per sample and head
            ("add_layer_norm", -1, (0, 3)),
            ("add_rms_norm", -1, (1, 3)),
            ("gated_rms_norm", -1, (2, 3)),
            ("gated_rms_norm", -1, (0, 1, 2, 3)),
            ("layer_norm", 1, (1,)),
            ("rms_norm", 1, (1, 3)),
            ("layer_norm", (1, 2, 3), (0, 1)),
            ("layer_norm", (2, 3), (1,)),
            ("rms_norm", (0, 2), (1, 2)),
            ("rms_norm", -1, (1, 3)),  # per head, with the heads before the tokens
            ("layer_norm", -1, (1, 2)),
            ("layer_norm", 1, (0, 2, 3)),  # one for each column
            ("rms_norm", (1, 2, 3), (0,)),  # weight normalization
        ]
    ),
    *(
        Case("layer_norm", SMALL, weight_axes=weight, bias_axes=bias)
        for weight, bias in itertools.permutations([None, (0, 3), (2, 3), (0, 1, 2, 3)], 2)
    ),
    *(
        Case("layer_norm", SMALL, parameters=given, options={"weight_offset": 1.0}).varying(0, 3)
        for given in [("weight",), ("bias",)]
    ),
    *(
        case.varying(*axes).but(parameter_layout=layout)
        for layout in LAYOUTS
        for case, axes in [
            (_case("layer_norm", SMALL), (0, 3)),
            (_case("instance_norm", SMALL), (0, 1)),
        ]
    ),
    *(
        case.but(layout=layout, weight_axes=weight, bias_axes=bias)
        for layout in _BOTH_LAYOUTS
        for case, weight, bias in [
            (_case("group_norm", SMALL, num_groups=3), (0, 1), None),
            (_case("group_norm", SMALL, num_groups=3), (1,), (0,)),
            (_case("group_norm", SMALL, num_groups=3).but(per_group=("weight",)), None, (0, 1)),
            (_case("group_norm", (9, 6), num_groups=2), (0, 1), (0, 1)),
            (_case("instance_norm", SMALL, channel_axis=2), (0, 2), (2,)),
            (_case("instance_norm", SMALL, weight_offset=-0.5), None, None),
            (_case("batch_norm", SMALL), (1,), ()),
            (_case("batch_norm", SMALL, training=False), (), (1,)),
        ]
    ),
    # Wide groups with no positions, which run as a layer norm where they can.
    *(
        _case("group_norm", shape, num_groups=2, weight_offset=1.0, dtype="float16").but(**fields)
        for shape in [(3, 80), (3, 80, 1, 1)]
        for fields in [
            {"weight_axes": (0, 1), "bias_axes": (0, 1)},
            {"weight_axes": (1,), "bias_axes": (0,)},
            {"per_group": ("weight",), "bias_axes": ()},
        ]
    ),
]

STAGE_CASES = [
    *(
        _case(operator, shape, dtype, axis=axis, activation=activation)
        for activation in ACTIVATIONS[1:]
        for operator, shape, dtype, axis in [
            ("layer_norm", (5, 75), "float32", -1),
            ("rms_norm", (5, 96), "bfloat16", -1),
            ("add_rms_norm", (2, 20, 35), "float16", 1),
            ("add_layer_norm", SMALL, "float64", (0, 2)),
            ("layer_norm", (70, 5), "float32", -1),
        ]
    ),
    *(
        case.but(options={"activation": "leaky_relu", "negative_slope": slope})
        for slope in (0.0, 1.0, -0.5, 30.0)
        for case in [
            _case("rms_norm", (5, 75)),
            _case("quantized_layer_norm", (5, 75), dtype="int8"),
            _case("instance_norm", SMALL, "bfloat16", "channels_last"),
            _case("batch_norm", SMALL, **_SKIP),
        ]
    ),
    *(
        Case(operator, SMALL, parameters=given, extras=("bias",), options={"axis": axis})
        for operator in ("rms_norm", "add_rms_norm")
        for given, axis in [(("weight",), -1), ((), 1)]
    ),
    *(
        _case("gated_rms_norm", SMALL, activation=activation, gate_first=first, **options)
        for activation in ("silu", "sigmoid")
        for first in (False, True)
        for options in [{"weight_offset": 1.0}, {"axis": (1, 2)}]
    ),
    *(
        _case("gated_rms_norm", SMALL, gate_first=first).but(parameters=())
        for first in (False, True)
    ),
    *(
        case.but(layout=layout, **_SKIP)
        for layout in _BOTH_LAYOUTS
        for case in [
            _case("group_norm", SMALL, num_groups=3),
            _case("group_norm", SMALL, num_groups=2, activation="silu").varying(0, 1),
            _case("instance_norm", SMALL, activation="relu").but(parameters=()),
            _case("batch_norm", SMALL, training=False, activation="relu"),
            _case("batch_norm", (9, 5), activation="gelu"),
        ]
    ),
    *(
        case.but(layout=layout, other_layout=other)
        for name in LAYOUTS
        for layout, other in [(name, "c"), ("c", name)]
        for case in [
            _case("gated_rms_norm", SMALL, gate_first=layout == "c"),
            _case("batch_norm", SMALL, activation="relu", **_SKIP),
            _case("quantized_rms_norm", SMALL, extras=("residual",), dtype="int8"),
        ]
    ),
]

QUANTIZED_CASES = [
    *(
        _case(operator, (3, 5, 384), "bfloat16", dtype=dtype, **options)
        for operator in QUANTIZED_NORMS
        for dtype in QUANTIZED_DTYPES
        for options in [
            *({"block": block} for block in (1, 3, 32, 128, 384)),
            *({"scale": scale} for scale in (0.002, 0.03, 10.0)),  # clips; fits; underflows
            {"extras": ("residual",), "total_dtype": "float32", "block": 64},
        ]
    ),
    *(
        case.but(options={"dtype": dtype})
        for dtype in QUANTIZED_DTYPES
        for case in [
            _case("quantized_rms_norm", (70,)).but(parameters=()),
            _case("quantized_rms_norm", SMALL, extras=("bias",), weight_offset=1.0),
            _case("quantized_layer_norm", SMALL, weight_offset=1.0).varying(0, 3),
            _case("quantized_rms_norm", (2, 3, 4, 16), block=8).varying(2, 3),
            _case("quantized_layer_norm", (2, 3, 4, 16), layout="swapped", block=4),
        ]
    ),
]

# Each is cut up, or shared among threads, in a way of its own.
FUSED_REGIME_CASES = [
    _case("layer_norm", (2, 301, 144), "bfloat16", weight_offset=1.0).varying(0, 2),
    _case("layer_norm", (150, 5, 72)).varying(0, 2),
    _case("layer_norm", (3, 2, 9001)).varying(0, 2),
    _case("layer_norm", (2, 150, 136), "float16").varying(0, 1, 2),
    _case("rms_norm", (2, 130, 5, 40)).varying(2, 3),
    _case("layer_norm", (3, 20, 900), axis=1).varying(0, 1),
    _case("add_rms_norm", (40, 1280), "bfloat16", total_dtype="float32"),
    _case("add_layer_norm", (2, 30001), "float16", total_dtype="float32", dtype="float32"),
    _case("gated_rms_norm", (200, 256), "bfloat16").but(other_layout="cut_rows"),
    _case("gated_rms_norm", (5000, 7), gate_first=True),
    _case("gated_rms_norm", (1, 50000), gate_first=True),
    _case("gated_rms_norm", (2, 700, 37), axis=1),
    _case("quantized_rms_norm", (50, 1024), "bfloat16", dtype="float8_e4m3fn", block=128),
    _case("quantized_rms_norm", (5000, 7), dtype="int8"),
    _case("quantized_layer_norm", (2, 40002), extras=("residual",), dtype="int8"),
    _case("quantized_layer_norm", (1, 60000), dtype="float8_e4m3fn", block=20000),
    *(
        case.but(layout=layout)
        for layout in _BOTH_LAYOUTS
        for case in [
            _case("group_norm", (2, 16, 40, 41), num_groups=2, activation="silu").varying(0, 1),
            _case("group_norm", (90, 48, 3, 3), num_groups=6).varying(0, 1),
            _case("batch_norm", (4, 3, 70, 71), "bfloat16", activation="relu", **_SKIP),
            _case("batch_norm", (16, 70, 7, 7), activation="relu", dtype="float16", **_SKIP),
        ]
    ),
    _case("rms_norm", (1, 96, 2, 24, 25), "bfloat16", axis=1, activation="silu"),
    _case("layer_norm", (2, 40001), activation="relu"),
    # The first pass keeps the slope if one thread takes a whole unit, and not otherwise.
    *(
        _case(operator, shape, activation="silu").but(values=values, parameter_dtype="float64")
        for operator, shape in [("rms_norm", (700, 96)), ("layer_norm", (5, 8001))]
        for values in (1e3, "some_huge")
    ),
    _case("add_rms_norm", (2000, 20), "bfloat16", activation="gelu"),
    _case("layer_norm", (3000, 9, 3), axis=1, activation="leaky_relu"),
    _case("rms_norm", (64, 4608), activation="silu").varying(0),
    _case("layer_norm", (2, 50000)).varying(0),
    _case("layer_norm", (2, 300, 70), axis=1).varying(0, 2),
    # Short statistics.
    _case("gated_rms_norm", (300, 5, 70), axis=1),
    _case("layer_norm", (4, 700, 6), weight_offset=1.0).varying(0, 2),
    _case("add_layer_norm", (700, 4, 6), activation="gelu").varying(0, 2),
    _case("rms_norm", (3000, 4), activation="relu").varying(0),
    _case("group_norm", (300, 8, 2, 2), num_groups=2, activation="relu", **_SKIP).varying(0, 1),
    _case("instance_norm", (70, 40, 3), "bfloat16", activation="leaky_relu", **_SKIP),
    # Calls that are cut into pieces, and rows that run as groups.
    _case("rms_norm", (2, 3, 500, 128)).varying(1, 3),
    _case("add_layer_norm", (3, 70, 12, 96), activation="silu").but(
        weight_axes=(0, 2, 3), bias_axes=(1, 3)
    ),
    _case("quantized_rms_norm", (2, 3, 500, 128), dtype="int8").varying(1, 3),
    _case("layer_norm", (2, 8, 100, 101), axis=(1, 2, 3), activation="relu").varying(1),
    _case("rms_norm", (2, 8, 100, 101), "bfloat16", "channels_last", axis=(1, 2, 3)).varying(0, 1),
    _case("batch_norm", (60, 1100), training=False, activation="gelu", **_SKIP),
]

_HARD = (2, 8, 6, 75)

FUSED_HARD_CASES = [
    *(
        case.but(parameter_dtype="float64")
        for dtype, values in [
            ("float32", -1e6),
            ("float32", "outlier_inside"),
            ("float32", "ramp"),
            ("float32", "pm_3e38"),
            ("bfloat16", "pm_1e30"),
            ("float16", "pm_40000"),
        ]
        for case in every_form(_HARD, dtype, values=values)
    ),
    *(case.but(options={"eps": 0.0}) for case in every_form((2, 40, 2, 30), values="pm_1e-30")),
    *(
        _case("gated_rms_norm", shape, axis=1, gate_first=True).but(values=values)
        for shape in [(2, 40, 295), (40, 995)]
        for values in ("some_far", "some_huge")
    ),
]

FUSED_CASES = [
    *FORM_CASES,
    *RESULT_DTYPE_CASES,
    *BROADCAST_CASES,
    *STAGE_CASES,
    *QUANTIZED_CASES,
    *FUSED_REGIME_CASES,
    *FUSED_HARD_CASES,
]
