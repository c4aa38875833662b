"""Layers of a user's own: some that compute a norm of ours, and some that only nearly do."""

import torch
import torch.nn.functional as F
from torch import nn


class Scaled(nn.Module):
    """An RMS norm under a name that does not say so. The stored pickle refers to this class."""

    def __init__(self, width, floor=1e-4):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.floor = floor

    def standardized(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.floor).rsqrt()

    def forward(self, x, gate=None):
        y = self.standardized(x) * self.weight
        return y if gate is None else y * gate


def _variant(name, forward):
    return type(name, (Scaled,), {"forward": forward})


def _mean_square(x):
    return x.square().mean(-1, keepdim=True)


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Scaled.forward(self, x)


class WithBias(Scaled):
    def __init__(self, width):
        super().__init__(width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5)


LOOK_ALIKES = {
    Scaled: "rms_norm(eps=0.0001)",
    _variant("Offset", lambda s, x: s.standardized(x) * (s.weight + 1)): (
        "rms_norm(eps=0.0001, weight_offset=1)"
    ),
    _variant("Centred", lambda s, x: Scaled.forward(s, x - x.mean(-1, keepdim=True))): (
        "layer_norm(eps=0.0001)"
    ),
    WithBias: "layer_norm(eps=1e-05)",
}

_NEAR_MISSES = {
    "EpsOutside": lambda s, x: x / (_mean_square(x).sqrt() + s.floor) * s.weight,
    "EpsAsClamp": lambda s, x: x * _mean_square(x).clamp(min=s.floor).rsqrt() * s.weight,
    "OtherEps": lambda s, x: x * (_mean_square(x) + 2 * s.floor).rsqrt() * s.weight,
    "Clipped": lambda s, x: Scaled.forward(s, x.clamp(-6e4, 6e4)),
    "Detached": lambda s, x: x * (_mean_square(x) + s.floor).rsqrt().detach() * s.weight,
    "Unweighted": lambda s, x: s.standardized(x),
    "Activated": lambda s, x: Scaled.forward(s, x).relu(),
    "Dropped": lambda s, x: F.dropout(Scaled.forward(s, x), 0.1, s.training),
    "Widening": lambda s, x: Scaled.forward(s, x).float(),
    "Paired": lambda s, x: (Scaled.forward(s, x), x),
    "ImagesDiffer": lambda s, x: Scaled.forward(s, x) * (2 if x.dim() == 4 else 1),
    "NeedsGate": lambda s, x, gate: Scaled.forward(s, x, gate),
    "Counting": _counting,
}
NEAR_MISSES = [_variant(f"{name}RMSNorm", forward) for name, forward in _NEAR_MISSES.items()]
