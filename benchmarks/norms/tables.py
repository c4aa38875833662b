"""The norms that are timed. Most are from real models."""

import dataclasses
import math

from benchmarks.norms.cases import Norm
from pynorm._verify._stages import QUANTIZED_LIMITS

COMMON = [
    Norm("layer_norm", (1, 4096)),
    Norm("layer_norm", (1024, 768)),
    Norm("layer_norm", (8192, 4096)),
    Norm("layer_norm", (50176, 96)),
    Norm("layer_norm", (4096, 1024), "float16"),
    Norm("layer_norm", (8, 96, 56, 56), axis=1),
    Norm("rms_norm", (2048, 4096)),
    Norm("rms_norm", (2048, 4096), "bfloat16"),
    Norm("rms_norm", (65536, 128), "bfloat16"),
    Norm("l2_normalize", (100000, 384)),
    Norm("l2_normalize", (8, 512, 38, 38), axis=1),
    Norm("group_norm", (2, 320, 64, 64), axis=1, groups=32),
    Norm("group_norm", (2, 64, 64, 320), groups=32),
    Norm("group_norm", (32, 256, 14, 14), axis=1, groups=32),
    Norm("group_norm", (1, 256, 256, 128), "bfloat16", groups=32, activation="silu"),
    Norm("instance_norm", (1, 64, 256, 256), axis=1),
    Norm("batch_norm", (32, 64, 56, 56), axis=1),
    Norm("batch_norm", (32, 56, 56, 64)),
    Norm("batch_norm", (32, 512, 7, 7), axis=1),
    Norm("batch_norm", (4096, 1024), axis=1),
]

FUSED = [
    Norm("layer_norm", (2, 4096, 1152), modulated=True),
    Norm("gated_rms_norm", (8192, 2048), "bfloat16"),
    Norm("add_rms_norm", (2048, 4096), "bfloat16", total_dtype="float32"),
    Norm("batch_norm", (32, 256, 56, 56), axis=1, activation="relu", skip=True),
    Norm("batch_norm", (32, 56, 56, 256), activation="relu", skip=True),
    Norm("group_norm", (2, 320, 64, 64), axis=1, groups=32, activation="silu", modulated=True),
    Norm("rms_norm", (1, 96, 4, 256, 256), "bfloat16", axis=1, activation="silu"),
    Norm("rms_norm", (1, 4, 256, 256, 96), "bfloat16", activation="silu"),
    Norm("instance_norm", (2, 64, 96, 96, 32), "bfloat16", activation="leaky_relu"),
    *(
        Norm("quantized_rms_norm", (2048, 4096), "bfloat16", quantized=to)
        for to in QUANTIZED_LIMITS
    ),
]


def _rows(operator: str, *shapes: tuple[int, int], dtype: str = "bfloat16") -> list[Norm]:
    return [Norm(operator, shape, dtype) for shape in shapes]


def _group(*shape: int, axis: int = 1, activation: str | None = None) -> Norm:
    return Norm("group_norm", shape, "bfloat16", axis, 32, activation)


GPU = [
    *_rows("rms_norm", *((2**27 // n, n) for n in (128, 256, 1024, 4096, 8192, 16384, 65536))),
    *_rows("layer_norm", *((2**27 // n, n) for n in (96, 768, 4096, 32768, 4099))),
    *_rows("layer_norm", (16384, 4096), dtype="float32"),
    *_rows("rms_norm", (65536, 1024), dtype="float32"),
    *_rows("l2_normalize", (200000, 384), dtype="float32"),
    *_rows("add_rms_norm", (32768, 4096)),
    Norm("layer_norm", (128, 96, 56, 56), "bfloat16", axis=1),
    *_rows("rms_norm", (32, 4096), (4096, 4096), (8192, 2560)),
    *_rows("layer_norm", (8192, 768), (16384, 1152)),
    *_rows("layer_norm", (12608, 1024), dtype="float32"),
    _group(2, 320, 64, 64),
    _group(16, 640, 32, 32),
    _group(64, 256, 56, 56),
    _group(2, 64, 64, 320, axis=-1, activation="silu"),
    _group(16, 16, 16, 1280, axis=-1, activation="silu"),
    _group(1, 1024, 1024, 128, axis=-1, activation="silu"),
    _group(1, 256, 512, 512, activation="silu"),
    Norm("instance_norm", (8, 64, 256, 256), axis=1),
    Norm("batch_norm", (256, 56, 56, 64), "float16"),
    Norm("batch_norm", (256, 14, 14, 1024), "float16"),
    Norm("batch_norm", (64, 7, 7, 512), "float16"),
    Norm("batch_norm", (64, 256, 56, 56), axis=1),
    Norm("batch_norm", (128, 2048, 7, 7), axis=1),
    Norm("batch_norm", (256, 3, 224, 224), axis=1),
    Norm("batch_norm", (8192, 1024), axis=1),
    *FUSED,
    *(dataclasses.replace(w, dtype="bfloat16") for w in FUSED if w.dtype == "float32"),
]


def _of_each_size(operator: str, *sample: int, **options: int) -> list[Norm]:
    """With as many samples as make about 1, 4 and 16 MiB of float32."""
    counts = [round(mebibytes * 2**18 / math.prod(sample)) for mebibytes in (1, 4, 16)]
    return [Norm(operator, (count, *sample), **options) for count in counts]


_WIDTHS = (16, 24, 32, 50, 64, 100, 128, 384, 1000, 1280)
_PLANES = ((512, 7, 7), (256, 14, 14), (128, 28, 28), (64, 64, 64))
# No RMS norm, whose backward pass in PyTorch is several operations and would flatter the mean.
GRID = [
    *(case for width in _WIDTHS for case in _of_each_size("layer_norm", width)),
    *(case for each in _PLANES for case in _of_each_size("group_norm", *each, axis=1, groups=32)),
    *(case for each in _PLANES for case in _of_each_size("instance_norm", *each, axis=1)),
    *(case for each in _PLANES for case in _of_each_size("batch_norm", *each, axis=1)),
    *(case for width in (64, 500, 4096) for case in _of_each_size("batch_norm", width, axis=1)),
]
CHANNELS_LAST = [case for case in COMMON if case.channels_last and case.dtype == "float32"]

# 256 KiB each, which is work for a thread or two.
SMALL = [
    Norm("layer_norm", (64, 1024)),
    Norm("group_norm", (1, 32, 32, 64), groups=32),
    Norm("batch_norm", (16, 16, 16, 16), axis=1),
]
# 1 MiB each, where the cost of a call shows, and then 4 MiB.
IN_CACHE = [
    Norm("layer_norm", (256, 1024)),
    Norm("layer_norm", (1, 2**18)),
    Norm("group_norm", (1, 64, 64, 64), axis=1, groups=1),
    Norm("group_norm", (1, 64, 64, 64), groups=32),
    Norm("batch_norm", (16, 4, 64, 64), axis=1),
    Norm("layer_norm", (1024, 1024)),
    Norm("layer_norm", (1, 2**20)),
    Norm("group_norm", (1, 64, 128, 128), axis=1, groups=1),
    Norm("group_norm", (1, 128, 128, 64), groups=32),
    Norm("batch_norm", (64, 4, 64, 64), axis=1),
]
# 64 MiB, and ten times that.
GROWING = [
    *(Norm("layer_norm", (4096 * times, 4096)) for times in (1, 10)),
    *(Norm("batch_norm", (2**14 * times, 1024), axis=1) for times in (1, 10)),
]
RESIDUAL = [Norm("add_layer_norm", (32768, 1024)), Norm("add_rms_norm", (16384, 4096), "bfloat16")]

# A discriminator's gradient penalty, and training on forces.
SECOND_ORDER = [
    Norm("group_norm", (16, 64, 32, 32), axis=1, groups=8, activation="leaky_relu"),
    Norm("group_norm", (16, 32, 32, 64), groups=8, activation="silu"),
    Norm("layer_norm", (32768, 128)),
    Norm("layer_norm", (2048, 512)),
]
