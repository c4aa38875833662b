"""What the GPU benchmarks run, and the tensors that they run it on."""

import argparse
import dataclasses
import math
import re

import torch
import workloads
from workloads import Workload

Tensors = dict[str, torch.Tensor]  # the operator's arrays by name, and the incoming gradients

_SHORT = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}


def _rows(operator: str, *shapes: tuple[int, int], dtype: str = "bfloat16") -> list[Workload]:
    return [Workload(operator, shape, dtype) for shape in shapes]


def _group(*shape: int, axis: int = 1, activation: str | None = None) -> Workload:
    return Workload("group_norm", shape, "bfloat16", axis, 32, activation)


# Shapes are in the order of memory, so channels last is (N, H, W, C).
SUITE = [
    *_rows("rms_norm", *((2**27 // n, n) for n in (128, 256, 1024, 4096, 8192, 16384, 65536))),
    *_rows("layer_norm", *((2**27 // n, n) for n in (96, 768, 4096, 32768, 4099))),
    *_rows("layer_norm", (16384, 4096), dtype="float32"),
    *_rows("rms_norm", (65536, 1024), dtype="float32"),
    *_rows("l2_normalize", (200000, 384), dtype="float32"),
    *_rows("add_rms_norm", (32768, 4096)),
    Workload("layer_norm", (128, 96, 56, 56), "bfloat16", axis=1),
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
    Workload("instance_norm", (8, 64, 256, 256), axis=1),
    Workload("batch_norm", (256, 56, 56, 64), "float16"),
    Workload("batch_norm", (256, 14, 14, 1024), "float16"),
    Workload("batch_norm", (64, 7, 7, 512), "float16"),
    Workload("batch_norm", (64, 256, 56, 56), axis=1),
    Workload("batch_norm", (128, 2048, 7, 7), axis=1),
    Workload("batch_norm", (256, 3, 224, 224), axis=1),
    Workload("batch_norm", (8192, 1024), axis=1),
    *workloads.FUSED,
    *(dataclasses.replace(w, dtype="bfloat16") for w in workloads.FUSED if w.dtype == "float32"),
]


def channels_last(work: Workload) -> bool:
    return work.per_channel and work.axis == -1


def label(work: Workload) -> str:
    """Such as `group_silu 2x320x64x64 bf16 CL`, with the shape as PyTorch shows it."""
    last = channels_last(work)
    words = [work.operator.removesuffix("_norm").removesuffix("_normalize")]
    words += [f"{work.groups}"] * (work.groups not in (None, 32))
    words += [f"axis{work.axis}"] * (not work.per_channel and work.axis != -1)
    words += ["eval"] * (not work.training) + ["modulated"] * work.modulated + ["skip"] * work.skip
    words += [work.activation] if work.activation else []
    words += [f"on_{_SHORT[work.total_dtype]}"] if work.total_dtype else []
    words += [work.quantized.partition("_")[0]] if work.quantized else []
    shape = (work.shape[0], work.shape[-1], *work.shape[1:-1]) if last else work.shape
    return f"{'_'.join(words)} {'x'.join(map(str, shape))} {_SHORT[work.dtype]}" + " CL" * last


def resized(work: Workload, megabytes: float) -> Workload:
    """With as many samples as make an array of that size, and smaller ones if one is too much."""
    sample = dataclasses.replace(work, shape=(1, *work.shape[1:]))
    excess = sample.nbytes / (megabytes * 2**20)
    shape = [max(2, math.ceil(1 / excess)), *work.shape[1:]]
    if excess > 1 and len(shape) >= 4:
        for axis in (-3, -2) if work.axis == -1 else (-2, -1):
            shape[axis] = max(2, round(shape[axis] / math.sqrt(2 * excess)))
    if excess > 1 and len(shape) == 3 and work.axis == -1:
        shape[1] = max(2, round(shape[1] / (2 * excess)))
    return dataclasses.replace(work, shape=tuple(shape))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filter", default="", metavar="REGEX", help="run the cases whose names match")
    for name, choices in ("--families", ["features", "channels"]), ("--dtypes", list(_SHORT)):
        add(name, nargs="*", choices=choices, default=choices)
    add("--random", type=int, metavar="N", help="draw N shapes in place of the fixed cases")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--megabytes", type=float, help="resize every case to about this")


def choose(options: argparse.Namespace) -> list[Workload]:
    cases = SUITE
    if options.random is not None:
        cases = workloads.draw(options.random, options.seed, sizes=(2**19, 2**26.5))
    chosen = [
        resized(work, options.megabytes) if options.megabytes else work
        for work in cases
        if ("channels" if work.per_channel else "features") in options.families
        and work.dtype in options.dtypes
        and any(re.search(options.filter, name) for name in (label(work), str(work)))
    ]
    if not chosen:
        raise SystemExit(f"no case of those families and dtypes matches {options.filter!r}")
    return list(dict.fromkeys(chosen))


def make_tensors(work: Workload, device: str) -> Tensors:
    """Channels are on axis 1, wherever they are in memory."""
    dtype = getattr(torch, work.dtype)
    batch_norm = work.operator == "batch_norm"

    def full(name: str | None = None) -> torch.Tensor:
        values = torch.randn(work.shape, dtype=getattr(torch, name or work.dtype), device=device)
        return values.movedim(-1, 1) if channels_last(work) else values

    def vector(mean: float) -> torch.Tensor:
        # cuDNN takes 16-bit batch norm only with float32 parameters.
        wide = torch.promote_types(dtype, torch.float32) if batch_norm else dtype
        return torch.empty(work.shape[work.axis], dtype=wide, device=device).normal_(mean, 0.1)

    tensors = {"x": full()} | ({"residual": full(work.total_dtype)} if work.has_residual else {})
    if work.gated:  # half of a projection's output
        tensors["gate"] = torch.cat([full(), full()], -1).chunk(2, -1)[1]
    if work.skip:
        tensors["skip"] = full()
    if work.modulated:  # two of the six parts that a diffusion transformer's block makes
        axis, shape = 1 if work.per_channel else work.axis, [1] * len(work.shape)
        shape[0], shape[axis] = work.shape[0], 6 * work.shape[work.axis]
        parts = torch.randn(shape, dtype=dtype, device=device).mul_(0.1).chunk(6, axis)
        tensors["weight"], tensors["bias"] = parts[:2]
    elif work.operator != "l2_normalize":
        tensors["weight"] = vector(1)
        if "rms" not in work.operator:
            tensors["bias"] = vector(0)
    if batch_norm:
        tensors |= {"running_mean": vector(0), "running_var": vector(1)}
    return (
        tensors | {"dy": full()} | ({"dtotal": full(work.total_dtype)} if work.has_residual else {})
    )


def make_sets(work: Workload, device: str) -> list[Tensors]:
    """Enough sets of tensors that, taken in turn, a large one has left the L2 cache."""
    count = min(max(math.ceil(2**27 / work.nbytes), 3), 24) if device == "cuda" else 2
    torch.manual_seed(0)
    return [make_tensors(work, device) for _ in range(count)]
