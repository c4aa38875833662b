"""Layers of a user's own: some that compute a norm of ours, and some that only nearly do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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


class Biased(Scaled):
    def __init__(self, width):
        super().__init__(width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return super().forward(x) + self.bias


class Unweighted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shape = (width,)

    def forward(self, x):
        return F.layer_norm(x.float(), self.shape, None, None, 1e-5).to(x.dtype)


class Shaped(nn.Module):
    """Parameters of any shape, whose names and order do not say which is which."""

    def __init__(self, *shape):
        super().__init__()
        self.b, self.a = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.ones(shape))
        self.tiny = 1e-4

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=self.tiny) * self.a + self.b


class Gated(Scaled):
    """Mamba2's: the gate comes first, and each group has a statistic of its own."""

    def __init__(self, width, groups=1):
        super().__init__(width)
        self.groups = groups

    def forward(self, x, gate=None):
        *leading, width = x.shape
        wide = x.float() if gate is None else x.float() * F.silu(gate.float())
        y = self.standardized(wide.reshape(*leading, self.groups, width // self.groups))
        return self.weight * y.reshape(x.shape).to(x.dtype)


class GatedByLayer(Scaled):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.Sigmoid()

    def forward(self, x, z):
        assert z.shape == x.shape
        return (super().forward(x.float()) * self.act(z)).to(x.dtype)


class BatchNormAct(nn.BatchNorm2d):
    """As timm's."""

    def __init__(self, width, act=nn.ReLU, drop=nn.Identity, **options):
        super().__init__(width, **options)
        self.drop, self.act = drop(), act()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class GroupNormAct(nn.GroupNorm):
    def __init__(self, width):
        super().__init__(2, width)
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x):
        return self.activation(super().forward(x))


class Frozen(nn.Module):
    """As DETR's."""

    def __init__(self, width):
        super().__init__()
        for name in "running_var", "bias", "running_mean", "weight":
            self.register_buffer(name, 0.5 + torch.rand(width))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


def variant(name, forward, base=Scaled):
    return type(name, (base,), {"forward": forward} if forward else {})


def _mean_square(x, axis=-1):
    return x.square().mean(axis, keepdim=True)


def _channels_first(self, x):
    x = x - x.mean(1, keepdim=True)
    return x / (_mean_square(x, 1) + self.tiny).sqrt() * self.a + self.b


def _permuted(self, x):
    return nn.LayerNorm.forward(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _flat_heads(self, x):
    return Shaped.forward(self, x.unflatten(-1, self.a.shape)).flatten(-2)


def _normalized(self, x):
    return F.normalize(x, dim=1) * 6**0.5 * self.weight[:, None, None, None]


class Case(NamedTuple):
    make: Callable
    operator: str  # as `explain` gives it
    shape: tuple = (3, 2, 6)
    inputs: int = 1


def _case(name, forward, base, arguments, *rest, **options):
    return name, Case(partial(variant(name, forward, base), *arguments, **options), *rest)


IMAGES, RMS, LAYER = (3, 6, 4, 5), "rms_norm(eps=0.0001", "layer_norm(eps=0.0001"
BATCH, GROUP = "batch_norm(eps=1e-05", "group_norm(num_groups=2, eps=1e-05"
THEN = ", activation='relu')"
# fmt: off
LOOK_ALIKES = dict([
    _case("Plain", None, Scaled, [6], f"{RMS})"),
    _case("Offset", lambda s, x: s.standardized(x) * (s.weight + 1), Scaled, [6],
          f"{RMS}, weight_offset=1)"),
    _case("Centred", lambda s, x: Scaled.forward(s, x - x.mean(-1, keepdim=True)), Scaled, [6],
          f"{LAYER})"),
    _case("KeepsDtype", lambda s, x: Scaled.forward(s, x.float()).to(x.dtype), Scaled, [6],
          f"{RMS})"),
    _case("Widening", lambda s, x: Scaled.forward(s, x.float()).float(), Scaled, [6], f"{RMS})"),
    _case("Activated", lambda s, x: F.leaky_relu(Scaled.forward(s, x), 0.2), Scaled, [6],
          f"{RMS}, activation='leaky_relu')"),
    _case("ComputedEps", lambda s, x: x * (_mean_square(x) + 2 * s.floor).rsqrt() * s.weight,
          Scaled, [6], "rms_norm(eps=0.0002)"),
    _case("PositiveWeight", lambda s, x: s.standardized(x) * s.weight.relu(), Scaled, [6],
          f"{RMS})"),
    _case("Biased", None, Biased, [6], f"{RMS})"),
    _case("Unweighted", None, Unweighted, [6], "layer_norm(eps=1e-05)"),
    _case("AnyWidth", lambda s, x: x * (_mean_square(x) + 1e-6).rsqrt(), nn.Module, [],
          "rms_norm(eps=1e-06)", (3, 2, 11)),
    _case("Summed", lambda s, x: x / (x.square().sum(-1, True) / x.shape[-1] + 1e-6).sqrt(),
          nn.Module, [], "rms_norm(eps=1e-06)", (3, 2, 11)),
    _case("Reshaped", lambda s, x: F.rms_norm(x.reshape(-1, x.size(-1)), x.shape[-1:], eps=1e-6)
          .view(x.shape), nn.Module, [], "rms_norm(eps=1e-06)", (3, 11)),
    _case("Unit", lambda s, x: F.normalize(x, dim=-1), nn.Module, [], "l2_normalize(eps=1e-12)"),
    _case("PerHead", None, Shaped, [2, 6], f"{LAYER})", (3, 5, 2, 6)),
    _case("HeadsBeforeTokens", None, Shaped, [2, 1, 6], f"{LAYER})", (3, 2, 5, 6)),
    _case("FlatHeads", _flat_heads, Shaped, [2, 6], f"{LAYER}) of a view", (3, 5, 12)),
    _case("ChannelsFirst", _channels_first, Shaped, [6, 1, 1], f"{LAYER}, axis=1)", IMAGES),
    _case("Permuted", _permuted, nn.LayerNorm, [6], "layer_norm(eps=1e-05) of a view", IMAGES),
    _case("Normalized", _normalized, Scaled, [6], "rms_norm(eps=1.66667e-25, axis=1)",
          (2, 6, 3, 4, 5)),
    _case("Gained", lambda s, x: F.normalize(x, dim=-1) * 3.0 * s.weight, Scaled, [6],
          "rms_norm(eps=1.66667e-25)"),
    _case("GateFirst", None, Gated, [6], f"gated_{RMS}, activation='silu', gate_first=True)",
          (3, 2, 6), 2),
    _case("Grouped", None, Gated, [12, 2], "gate_first=True) of a view", (3, 2, 12), 2),
    _case("GateLast", None, GatedByLayer, [6], f"gated_{RMS}, activation='sigmoid')", (4, 6), 2),
    _case("OneGroup", None, nn.GroupNorm, [1, 6], "group_norm(num_groups=1, eps=1e-05)", IMAGES),
    _case("NoAffine", None, nn.GroupNorm, [2, 6], f"{GROUP})", IMAGES, affine=False),
    _case("Instance", None, nn.InstanceNorm2d, [6], "instance_norm(eps=1e-05)", IMAGES,
          affine=True),
    _case("GroupAct", None, GroupNormAct, [6], f"{GROUP}, activation='silu')", IMAGES),
    _case("GroupGelu", lambda s, x: F.gelu(nn.GroupNorm.forward(s, x)), nn.GroupNorm, [2, 6],
          f"{GROUP}, activation='gelu')", IMAGES),
    _case("GroupTanh", lambda s, x: F.gelu(nn.GroupNorm.forward(s, x), approximate="tanh"),
          nn.GroupNorm, [2, 6], f"{GROUP}, activation='gelu_tanh')", IMAGES),
    _case("BatchRelu", lambda s, x: nn.BatchNorm1d.forward(s, x).relu(), nn.BatchNorm1d, [6],
          f"{BATCH}, activation='relu')", (8, 6)),
    _case("BatchAct", None, BatchNormAct, [6], BATCH + THEN, IMAGES),
    _case("BatchHardswish", None, BatchNormAct, [6, nn.Hardswish], "with its sublayers", IMAGES),
    _case("Averaging", None, BatchNormAct, [6], BATCH + THEN, IMAGES, momentum=None),
    _case("Untracked", None, BatchNormAct, [6], BATCH + THEN, IMAGES, track_running_stats=False),
    _case("Frozen", None, Frozen, [6], f"{BATCH})", IMAGES),
])
# fmt: on


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Scaled.forward(self, x)


def _in_place(self, x):
    return x.mul_((_mean_square(x.detach()) + self.floor).rsqrt()) * self.weight


_DIFFERS = "not those of any of pynorm's operators"
_NEAR_MISSES = {
    "EpsOutside": (lambda s, x: x / (_mean_square(x).sqrt() + s.floor) * s.weight, _DIFFERS),
    "EpsAsClamp": (lambda s, x: x / _mean_square(x).clamp(min=s.floor).sqrt(), "calls clamp"),
    "Unbiased": (lambda s, x: x * (x.var(-1, keepdim=True) + s.floor).rsqrt() * s.weight, _DIFFERS),
    "NeedsGate": (lambda s, x, gate: Scaled.forward(s, x, gate), "applies mul"),
    "Detached": (
        lambda s, x: x * (_mean_square(x) + s.floor).rsqrt().detach() * s.weight,
        _DIFFERS,
    ),
    "Clipped": (lambda s, x: Scaled.forward(s, x.clamp(-1e9, 1e9)), "calls clamp"),
    "Dropped": (lambda s, x: F.dropout(Scaled.forward(s, x), 0.1), "applies dropout"),
    "Guarded": (lambda s, x: Scaled.forward(s, x) if x.sum() else x, "values of a tensor"),
    "Paired": (lambda s, x: (Scaled.forward(s, x), x), "not one tensor"),
    "Counting": (_counting, "changes its attributes"),
    "InPlace": (_in_place, _DIFFERS),
}
NEAR_MISSES = {
    name: (variant(f"{name}RMSNorm", forward), reason)
    for name, (forward, reason) in _NEAR_MISSES.items()
}
