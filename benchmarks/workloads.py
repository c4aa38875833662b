"""What the benchmarks run: norms and fused forms from real models, and shapes drawn at random."""

import dataclasses
import itertools
import math
import random
from typing import Any

import ml_dtypes
import numpy as np

DTYPES = {name: np.dtype(name) for name in ("float32", "float64", "float16")}
DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)
CHANNEL_NORMS = ("group_norm", "instance_norm", "batch_norm")
_FEATURE_NORMS = ("layer_norm", "rms_norm", "l2_normalize", "add_layer_norm", "add_rms_norm")
LIMITS = {"int8": 127, "float8_e4m3fn": 448}  # of the quantized dtypes


@dataclasses.dataclass(frozen=True)
class Workload:
    operator: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    axis: int = -1  # normalized, or of the channels
    groups: int | None = None
    activation: str | None = None
    training: bool = True
    modulated: bool = False  # weight and bias are per sample, and the weight is an offset from 1
    skip: bool = False
    total_dtype: str | None = None  # also the residual's
    quantized: str | None = None  # y's dtype

    def __str__(self) -> str:
        words = [self.operator.removesuffix("_norm").removesuffix("_normalize")]
        words += [f"{self.groups}"] * (self.groups is not None)
        if self.per_channel:
            words += ["last"] * (self.axis == -1) + ["inference"] * (not self.training)
        elif self.axis != -1:
            words.append(f"axis {self.axis}")
        words += ["modulated"] * self.modulated + ["skip"] * self.skip + [self.activation]
        words += ["x".join(map(str, self.shape)), self.dtype]
        words += [self.total_dtype and f"on {self.total_dtype}"]
        words += [self.quantized and f"to {self.quantized}"]
        return " ".join(filter(None, words))

    @property
    def per_channel(self) -> bool:
        return self.operator in CHANNEL_NORMS

    @property
    def has_residual(self) -> bool:
        return self.operator.startswith("add_")

    @property
    def gated(self) -> bool:
        return self.operator.startswith("gated_")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def eps(self) -> float:
        return 1e-5

    def options(self) -> dict[str, Any]:
        """pynorm's keywords other than arrays."""
        if self.quantized:
            return {"dtype": self.quantized, "eps": self.eps}
        options: dict[str, Any] = {"eps": self.eps}
        options["channel_axis" if self.per_channel else "axis"] = self.axis
        if self.activation:
            options["activation"] = self.activation
        if self.operator == "group_norm":
            options["num_groups"] = self.groups
        if self.operator == "batch_norm":
            options["training"] = self.training
        if self.modulated:
            options["weight_offset"] = 1.0
        if self.total_dtype:
            options["total_dtype"] = self.total_dtype
        return options

    def arrays(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The operator's arrays by name, with the full-size ones first, and dy."""
        rng = np.random.default_rng(0)
        length = self.shape[self.axis]

        def normal(shape: Any, mean: float = 0, deviation: float = 1, dtype: Any = None) -> Any:
            values = rng.standard_normal(shape, np.float32) * deviation + mean
            return aligned(values.astype(DTYPES[dtype or self.dtype], copy=False))

        arrays = {"x": normal(self.shape)}
        if self.has_residual:
            arrays["residual"] = normal(self.shape, dtype=self.total_dtype)
        if self.gated:  # half of a projection's output
            arrays["gate"] = np.split(normal((*self.shape[:-1], 2 * self.shape[-1])), 2, -1)[1]
        if self.skip:
            arrays["skip"] = normal(self.shape)
        if self.modulated:  # two of the six parts that a diffusion transformer's block makes
            shape = [self.shape[0]] + [1] * (len(self.shape) - 1)
            shape[self.axis] = 6 * length
            arrays["weight"], arrays["bias"] = np.split(normal(shape, 0, 0.1), 6, self.axis)[:2]
        elif self.operator != "l2_normalize":
            arrays["weight"] = normal(length, 1, 0.1)
            if "rms" not in self.operator:
                arrays["bias"] = normal(length, 0, 0.1)
        if not self.training:
            arrays |= {
                "running_mean": normal(length, 0, 0.1),
                "running_var": normal(length, 1, 0.1),
            }
        return arrays, normal(self.shape)


def aligned(values: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as the peers' own arrays do."""
    memory = np.empty(values.nbytes + 63, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


SUITE = [
    Workload("layer_norm", (1, 4096)),
    Workload("layer_norm", (1024, 768)),
    Workload("layer_norm", (8192, 4096)),
    Workload("layer_norm", (50176, 96)),
    Workload("layer_norm", (4096, 1024), "float16"),
    Workload("layer_norm", (8, 96, 56, 56), axis=1),
    Workload("rms_norm", (2048, 4096)),
    Workload("rms_norm", (2048, 4096), "bfloat16"),
    Workload("rms_norm", (65536, 128), "bfloat16"),
    Workload("l2_normalize", (100000, 384)),
    Workload("l2_normalize", (8, 512, 38, 38), axis=1),
    Workload("group_norm", (2, 320, 64, 64), axis=1, groups=32),
    Workload("group_norm", (2, 64, 64, 320), groups=32),
    Workload("group_norm", (32, 256, 14, 14), axis=1, groups=32),
    Workload("group_norm", (1, 256, 256, 128), "bfloat16", groups=32, activation="silu"),
    Workload("instance_norm", (1, 64, 256, 256), axis=1),
    Workload("batch_norm", (32, 64, 56, 56), axis=1),
    Workload("batch_norm", (32, 56, 56, 64)),
    Workload("batch_norm", (32, 512, 7, 7), axis=1),
    Workload("batch_norm", (4096, 1024), axis=1),
]

FUSED = [
    Workload("layer_norm", (2, 4096, 1152), modulated=True),
    Workload("gated_rms_norm", (8192, 2048), "bfloat16"),
    Workload("add_rms_norm", (2048, 4096), "bfloat16", total_dtype="float32"),
    Workload("batch_norm", (32, 256, 56, 56), axis=1, activation="relu", skip=True),
    Workload("batch_norm", (32, 56, 56, 256), activation="relu", skip=True),
    Workload("group_norm", (2, 320, 64, 64), axis=1, groups=32, activation="silu", modulated=True),
    Workload("rms_norm", (1, 96, 4, 256, 256), "bfloat16", axis=1, activation="silu"),
    Workload("rms_norm", (1, 4, 256, 256, 96), "bfloat16", activation="silu"),
    Workload("instance_norm", (2, 64, 96, 96, 32), "bfloat16", activation="leaky_relu"),
    *(Workload("quantized_rms_norm", (2048, 4096), "bfloat16", quantized=to) for to in LIMITS),
]


class _Shapes:
    """Draws workloads of about `size` values, with every length on a logarithmic scale."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def length(self, low: float, high: float) -> int:
        return max(1, round(2 ** self.rng.uniform(math.log2(low), math.log2(max(high, low)))))

    def divisor(self, number: int) -> int:
        return self.rng.choice([n for n in range(1, number + 1) if number % n == 0])

    def feature_norm(self, operator: str, size: int) -> Workload:
        reduced = self.length(3, min(size, 32768))
        if self.rng.random() < 0.65:
            return Workload(operator, (max(1, size // reduced), reduced))
        inner = self.length(2, size / reduced)
        return Workload(operator, (max(1, size // reduced // inner), reduced, inner), axis=1)

    def channel_norm(self, operator: str, size: int) -> Workload:
        rng, channels = self.rng, self.length(1, 2048)
        samples = rng.choice([1, self.length(2, min(256, size / channels / 4))])
        height = max(2, round(math.sqrt(size / channels / samples)))
        positions = (height, height + rng.choice([0, 0, 1, 3]))
        last = rng.random() < 0.5
        return Workload(
            operator,
            (samples, *positions, channels) if last else (samples, channels, *positions),
            axis=-1 if last else 1,
            groups=rng.choice([1, self.divisor(channels)]) if operator == "group_norm" else None,
            activation=rng.choice([None, None, "relu", "silu"]),
            training=operator != "batch_norm" or rng.random() < 0.6,
        )

    def few_values(self, size: int) -> Workload:
        """Under 20 values per statistic."""
        few, channels = self.length(3, 19), self.length(16, 512)
        choices = [
            Workload(self.rng.choice(_FEATURE_NORMS), (size // few, few)),
            Workload("instance_norm", (size // few // channels, channels, few), axis=1),
            Workload("batch_norm", (few, size // few), axis=1),
        ]
        return self.rng.choices(choices, weights=(2, 1, 1))[0]

    def few_columns(self, size: int) -> Workload:
        """Under 16 statistics side by side in memory."""
        few, rows = self.length(2, 15), self.length(32, 4096)
        shape = (size // rows // few, rows, few)
        if self.rng.random() < 0.5:
            return Workload(self.rng.choice(_FEATURE_NORMS), shape, axis=1)
        return Workload(self.rng.choice(["instance_norm", "batch_norm"]), shape)

    def tiny_samples(self, size: int) -> Workload:
        """Channels-last group norm of a few positions."""
        groups = self.length(1, 4)
        sample = (self.length(1, 3), self.length(2, 3), groups * self.length(2, 4))
        return Workload("group_norm", (size // math.prod(sample), *sample), groups=groups)

    def many_channels(self, size: int) -> Workload:
        """Group norm with nothing but channels."""
        samples, groups = self.length(1, 8), self.rng.choice([1, self.length(2, 32)])
        channels = size // samples // groups * groups
        return Workload("group_norm", (samples, channels), axis=1, groups=groups)


def draw(count: int, seed: int, sizes: tuple[float, float] = (2**15, 2**23.5)) -> list[Workload]:
    """Workloads of that many values. Every fourth is of a kind that is hard to vectorize."""
    shapes = _Shapes(seed)
    operators = itertools.cycle([*_FEATURE_NORMS, *CHANNEL_NORMS, "group_norm", "batch_norm"])
    awkward = itertools.cycle(
        [shapes.few_values, shapes.few_columns, shapes.tiny_samples, shapes.many_channels]
    )
    workloads = []
    for index in range(count):
        if index % 4 == 3:  # large enough to be held against the floor
            work = next(awkward)(shapes.length(max(sizes[0], 2**19.5), sizes[1]))
        else:
            operator = next(operators)
            make = shapes.channel_norm if operator in CHANNEL_NORMS else shapes.feature_norm
            work = make(operator, shapes.length(*sizes))
        workloads.append(dataclasses.replace(work, dtype=shapes.rng.choice(["float32", *DTYPES])))
    return workloads
