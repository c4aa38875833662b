"""A norm as a case: its name, its options and its arrays."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and float8)
import numpy as np
import torch

Arrays = Mapping[str, Any]  # the operator's arrays by name, and the incoming gradients
CHANNEL_NORMS = ("group_norm", "instance_norm", "batch_norm")
LEARNED = ("x", "residual", "gate", "skip", "weight", "bias")
INCOMING = ("dy", "dtotal")
EPS = 1e-5
_TINY_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Norm:
    operator: str
    shape: tuple[int, ...]  # in the order of memory, so channels last is (N, H, W, C)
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
            words += ["last"] * self.channels_last + ["inference"] * (not self.training)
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
    def channels_last(self) -> bool:
        return self.per_channel and self.axis == -1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def tiny(self) -> "Norm":
        """With its longest axis halved until it is small. The groups stay whole."""
        lengths = dict(enumerate(self.shape))
        if self.groups:
            del lengths[self.axis % len(self.shape)]
        longest = max(lengths, key=lengths.__getitem__)
        if self.nbytes <= _TINY_BYTES or lengths[longest] < 4:
            return self
        shape = tuple(n // 2 if axis == longest else n for axis, n in enumerate(self.shape))
        return dataclasses.replace(self, shape=shape).tiny()

    def options(self) -> dict[str, Any]:
        """pynorm's keywords other than arrays."""
        if self.quantized:
            return {"dtype": self.quantized, "eps": EPS}
        options = {
            "eps": EPS,
            "channel_axis" if self.per_channel else "axis": self.axis,
            "eps_mode": "max" if self.operator == "l2_normalize" else None,  # as in PyTorch
            "activation": self.activation,
            "num_groups": self.groups,
            "training": self.training if self.operator == "batch_norm" else None,
            "weight_offset": 1.0 if self.modulated else None,
            "total_dtype": self.total_dtype,
        }
        return {name: value for name, value in options.items() if value is not None}

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        """All of a forward call's."""
        return {
            name: each for name, each in arrays.items() if name not in INCOMING
        } | self.options()

    def tensors(self, device: str, seed: int = 0) -> dict[str, torch.Tensor]:
        """In the order of the operator's arguments."""
        generator = torch.Generator(device).manual_seed(seed)
        length = self.shape[self.axis]

        def normal(shape: Any, mean: float = 0, deviation: float = 1, dtype: Any = None) -> Any:
            values = torch.empty(shape, dtype=getattr(torch, dtype or self.dtype), device=device)
            return values.normal_(mean, deviation, generator=generator)

        def vector(mean: float) -> torch.Tensor:
            # cuDNN takes 16-bit batch norm only with float32 parameters.
            is_wide = self.operator == "batch_norm" and self.dtype != "float64"
            return normal(length, mean, 0.1, "float32" if is_wide else None)

        tensors = {"x": normal(self.shape)}
        if self.has_residual:
            tensors["residual"] = normal(self.shape, dtype=self.total_dtype)
        if self.gated:  # half of a projection's output
            tensors["gate"] = normal((*self.shape[:-1], 2 * self.shape[-1])).chunk(2, -1)[1]
        if self.skip:
            tensors["skip"] = normal(self.shape)
        if self.modulated:  # two of the six parts that a diffusion transformer's block makes
            shape = [self.shape[0]] + [1] * (len(self.shape) - 1)
            shape[self.axis] = 6 * length
            tensors["weight"], tensors["bias"] = normal(shape, 0, 0.1).chunk(6, self.axis)[:2]
        elif self.operator != "l2_normalize":
            tensors["weight"] = vector(1)
            if "rms" not in self.operator:
                tensors["bias"] = vector(0)
        if not self.training:
            tensors |= {"running_mean": vector(0), "running_var": vector(1)}
        tensors["dy"] = normal(self.shape)
        if self.has_residual:
            tensors["dtotal"] = normal(self.shape, dtype=self.total_dtype)
        return tensors


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Without a copy, if it is on the CPU."""
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))
