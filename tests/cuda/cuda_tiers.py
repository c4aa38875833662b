"""Cases that between them reach every CUDA kernel, and every size of team."""

from support.cases import DTYPES, Case

_COLUMNS = {"axis": 1}
_GROUPS = {"num_groups": 2, "activation": "silu"}

# A case, and the team that its forward and its backward call get on a small Hopper card.
TEAMS = [
    (Case("layer_norm", (70, 96)), "registers", "block"),
    (Case("add_rms_norm", (11, 500)), "registers", "block"),
    (Case("add_layer_norm", (5, 4096), "bfloat16"), "registers", "block"),
    (Case("layer_norm", (7, 2501)), "registers", "block"),
    (Case("rms_norm", (3, 16384), "float16"), "registers", "cluster"),
    (Case("add_layer_norm", (5, 20000), values=1e6), "cluster", "cluster"),
    (Case("add_layer_norm", (9, 40001), "bfloat16", values="pm_1e30"), "cluster", "cluster"),
    (Case("layer_norm", (2, 65536), values="some_huge"), "cluster", "cluster"),
    (Case("add_layer_norm", (2, 500004), values=1e6), "split", "split"),
    (Case("l2_normalize", (2, 70001), "bfloat16", options={"eps_mode": "max"}), "cluster", "split"),
    (Case("layer_norm", (2, 20, 70), options=_COLUMNS), "block", "block"),
    (Case("layer_norm", (2, 60, 72), "bfloat16", options=_COLUMNS), "block", "block"),
    (Case("add_rms_norm", (2, 600, 35), options=_COLUMNS), "cluster", "cluster"),
    (Case("layer_norm", (1, 8300, 33), values=1e3, options=_COLUMNS), "split", "split"),
    (Case("instance_norm", (3, 5, 6, 6)), "block", "block"),
    (Case("group_norm", (3, 12, 14, 14), options=_GROUPS), "block", "block"),
    (Case("batch_norm", (37, 4, 7, 7), "float16"), "block", "block"),
    (Case("batch_norm", (5, 3, 64, 64), values=1e6), "cluster", "cluster"),
    (Case("group_norm", (2, 6, 65, 65), "bfloat16", options=_GROUPS), "cluster", "cluster"),
    (Case("group_norm", (1, 6, 400, 400), values=1e3, options=_GROUPS), "split", "split"),
    (
        Case("batch_norm", (3, 2, 400, 400), values="pm_1e30", parameter_dtype="f8"),
        "split",
        "split",
    ),
    (Case("batch_norm", (9, 3, 40, 40), layout="channels_last"), "split", "split"),
]


def _case(operator, shape, dtype="float32", /, extras=(), **options):
    return Case(operator, shape, dtype, options=options, extras=extras)


def _modulated(case):
    """With a weight and a bias for each sample."""
    along = 1 if "num_groups" in case.options or "axis" in case.options else len(case.shape) - 1
    return case.but(options={"weight_offset": 1.0}).varying(0, along)


def _with_skip(shape, dtype="float32", /, **options):
    return _case("batch_norm", shape, dtype, ("skip",), **{"activation": "relu"} | options)


_STREAM = {"total_dtype": "float32"}

FUSED_TEAMS = [
    (_modulated(_case("layer_norm", (2, 70, 1152), "bfloat16")), "block", "block"),
    (_case("add_rms_norm", (5, 4096), "float16", **_STREAM), "block", "block"),
    (_case("gated_rms_norm", (3, 32768), "bfloat16"), "cluster", "cluster"),
    (_case("layer_norm", (2, 32768)).varying(0, 1), "cluster", "cluster"),
    (_case("gated_rms_norm", (2, 240000), gate_first=True), "split", "split"),
    (_case("add_layer_norm", (1, 240000), "bfloat16", **_STREAM), "split", "split"),
    (_case("layer_norm", (2, 70000), "float16").varying(0, 1), "cluster", "split"),
    (_case("gated_rms_norm", (1, 140001)), "split", "split"),
    (_modulated(_case("layer_norm", (3, 40, 88), "bfloat16", axis=1)), "block", "block"),
    (_case("gated_rms_norm", (2, 300, 72), axis=1, gate_first=True), "cluster", "cluster"),
    (_modulated(_case("layer_norm", (2, 4000, 40), axis=1)), "cluster", "split"),
    (_case("gated_rms_norm", (1, 4000, 40), axis=1), "split", "split"),
    (_modulated(_case("group_norm", (3, 12, 16, 16), "bfloat16", **_GROUPS)), "block", "block"),
    (_with_skip((5, 3, 80, 80), "bfloat16"), "cluster", "cluster"),
    (
        _modulated(_case("group_norm", (2, 4, 400, 296), extras=("skip",), **_GROUPS)),
        "split",
        "split",
    ),
    (_with_skip((9, 8, 40, 40), dtype="float16").but(layout="channels_last"), "split", "split"),
    (_case("rms_norm", (70, 96), "bfloat16", activation="silu"), "block", "block"),
    (_case("rms_norm", (2, 96, 72), "bfloat16", axis=1, activation="silu"), "cluster", "cluster"),
    (_case("layer_norm", (2, 32768), activation="leaky_relu"), "cluster", "cluster"),
    (_case("layer_norm", (1, 480000), activation="gelu").varying(), "split", "split"),
    (_case("layer_norm", (1, 4000, 40), axis=1, activation="relu").varying(2), "split", "split"),
]

# Blocks within a warp, across warps and across rounds; then a row that one block cannot hold.
QUANTIZED = [
    _case("quantized_rms_norm", shape, "bfloat16", dtype=dtype, **options)
    for shape, dtype, options in [
        ((70, 48), "int8", {"block": 24}),
        ((3, 4608), "float8_e4m3fn", {"block": 96}),
        ((3, 4608), "int8", {"block": 1536, "extras": ("residual",)}),
        ((2, 40000), "float8_e4m3fn", {}),
        ((2, 40000), "int8", {"scale": 0.03}),
        ((2, 64000), "int8", {"extras": ("residual",)}),
        ((2, 64000), "float8_e4m3fn", {"block": 128}),
    ]
]

_EACH_ACCESS = [
    *(
        Case(operator, (3, width), layout=layout)
        for width in (8, 96, 504, 16392)
        for operator, layout in [
            ("add_layer_norm", "c"),
            ("rms_norm", "c"),
            ("layer_norm", "one_in"),
        ]
    ),
    *(Case("add_layer_norm", (9, width)) for width in (263, 7)),
    *(Case("add_layer_norm", (2, 9, inner), options=_COLUMNS) for inner in (72, 71, 7)),
    *(Case("group_norm", (2, 4, inner), options=_GROUPS) for inner in (264, 263, 7)),
    *(
        Case("group_norm", (2, channels, 70), layout="channels_last", options=_GROUPS)
        for channels in (16, 18)
    ),
]

ACCESSES = [
    *(case.but(dtype=dtype) for dtype in DTYPES for case in _EACH_ACCESS),
    *(
        case.but(dtype=dtype, parameter_dtype="float32")
        for dtype in ("float16", "bfloat16")
        for case in _EACH_ACCESS
        if "group" not in case.operator
    ),
    *(case.but(dtype="bfloat16", other_dtype="float32") for case in _EACH_ACCESS),
    *(
        case.but(dtype=dtype, options={"dtype": "float16"})
        for dtype in ("float32", "float64")
        for case in _EACH_ACCESS
        if case.shape[-1] < 300
    ),
    *(
        Case("batch_norm", (4, 3, 50), dtype, options={"training": False})
        for dtype in ("float32", "float64")
    ),
    Case("layer_norm", (6, 50), layout="stepped"),
    Case("layer_norm", (0, 50)),
    *(Case("group_norm", (2, 4, 301), d, options=_GROUPS, where_axes=(0, 2)) for d in DTYPES),
    Case("instance_norm", (700, 37), lengths=(3, 0, 690, 7), where_axes=(0, 1)),
    Case("layer_norm", (5, 9000), where_axes=(0, 1)),
]

# Enough rows that each team of a backward call takes several, on a small card or a large one.
MANY_ROWS = [
    Case("layer_norm", (9000, 128), "bfloat16", parameter_dtype="float32"),
    Case("layer_norm", (300, 4100)),
    Case("rms_norm", (150, 8200), "float16"),
    Case("add_layer_norm", (50, 7, 1031), "bfloat16", layout="cut_all", other_layout="c"),
    Case("layer_norm", (40, 30, 700), options=_COLUMNS),
]

# Sets of parameters that several blocks share, that one block takes, and that a team takes in turn.
MANY_SETS = [
    _modulated(_case("layer_norm", (2, 4500, 128), "bfloat16")),
    _modulated(_case("layer_norm", (40, 70, 64))),
    _modulated(_case("layer_norm", (150, 3, 2056), "float16")),
    _case("rms_norm", (300, 6, 128), "bfloat16").varying(1, 2),
    _case("layer_norm", (200, 2056), "bfloat16").varying(0, 1),
]

# Folded rows that end early, and many chunks to a sample.
FOLDED = [
    Case("batch_norm", (4099, 3), values=1e6),
    Case("batch_norm", (4104, 3), "bfloat16"),
    Case("group_norm", (2, 6, 1100), layout="channels_last", values="ramp", options=_GROUPS),
    Case("batch_norm", (70, 4, 5, 5), "float16"),
    Case("batch_norm", (40000, 32), values="outlier_first"),
    _with_skip((4104, 3), "bfloat16", dtype="float32"),
    _with_skip((70, 8, 7, 7), "float16", activation="gelu"),
]

TIERS = [
    *(case for case, *_ in TEAMS + FUSED_TEAMS),
    *QUANTIZED,
    *ACCESSES,
    *MANY_ROWS,
    *MANY_SETS,
    *FOLDED,
]

# Between them, these feel every choice of the launch table.
TUNED = [
    Case("layer_norm", (40, 400)),
    Case("rms_norm", (9, 5)),
    Case("layer_norm", (20, 1000)),
    Case("add_rms_norm", (3, 2051), "bfloat16"),
    Case("rms_norm", (2, 6000)),
    Case("layer_norm", (1, 200000)),
    Case("layer_norm", (8, 96, 132), options=_COLUMNS),
    Case("group_norm", (2, 4, 130, 128), options=_GROUPS),
    Case("batch_norm", (64, 4, 7, 7)),
    Case("batch_norm", (64, 4, 15, 15)),
    Case("batch_norm", (300, 2, 7, 7)),
    Case("batch_norm", (3000, 32)),
    _case("gated_rms_norm", (3, 2048), "bfloat16"),
]
