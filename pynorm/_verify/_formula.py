"""The one formula behind every operator, in plain NumPy and higher precision."""

import itertools
import math
from typing import Any

import numpy as np

from pynorm._binding._results import Array, Axis, DType, Stats
from pynorm._verify._stages import activation_and_slope, sigmoid

_PREFIXES = ("quantized_", "gated_", "add_", "sync_")


class Formula:
    """An operator applied to `x`, or to the total, with the arguments of its backward call.

    Nothing is rounded, so `dtype` and `total_dtype` change nothing.
    """

    def __init__(
        self,
        operator: str,
        x: Array,
        *,
        eps: float,
        weight: Array | None = None,
        bias: Array | None = None,
        axis: Axis = -1,
        weight_offset: float = 0.0,
        eps_mode: str = "add",
        num_groups: int | None = None,
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = 0.01,
        training: bool = True,
        comm: Any = None,
        key: str = "",
        skip: Array | None = None,
        gate: Array | None = None,
        gate_first: bool = False,
        where: Array | None = None,
        segments: Array | None = None,
        frozen: bool = False,
        dtype: DType = None,
        total_dtype: DType = None,
    ) -> None:
        for prefix in _PREFIXES:
            operator = operator.removeprefix(prefix)
        x = np.asarray(x)
        is_narrow = x.dtype.itemsize < 8 and x.dtype.kind not in "biu"
        self.precision: Any = np.float64 if is_narrow else np.longdouble
        self.operator, self.eps, self.eps_mode = operator, self.precision(eps), eps_mode
        self.activation, self.gate_first = activation, gate_first
        self.frozen = frozen or not training
        self.centred = operator not in ("rms_norm", "l2_normalize")
        self.per_channel = operator in ("group_norm", "instance_norm", "batch_norm")
        self.channel_axis, self.shape = channel_axis, x.shape
        if self.per_channel:  # seen as (samples, groups, channels of a group, positions)
            samples, channels, *rest = np.moveaxis(x, channel_axis, 1).shape
            groups = channels if num_groups is None else num_groups
            self.moved = (samples, channels, *rest)
            self.grouped = (samples, groups, channels // groups if groups else 1, math.prod(rest))
            self.axes: tuple[int, ...] = (0, 2, 3) if operator == "batch_norm" else (2, 3)
        else:
            self.axes = tuple(sorted(int(a) % x.ndim for a in np.atleast_1d(axis)))
        self.offsets = None if segments is None else np.asarray(segments)
        self.where = None if where is None else self._arranged(np.broadcast_to(where, x.shape)) != 0
        self.skip = None if skip is None else self._kept(self._arranged(skip))
        self.gate = None if gate is None else self._arranged(gate)
        self.function, self.slope = activation_and_slope(activation, negative_slope)
        self.keeps_sign = activation == "leaky_relu" and negative_slope >= 0
        self.x = self.ungated = self._kept(self._arranged(x))
        if gate_first:
            self.x = self.x * self.function(self.gate)
        self.comm = None if self.frozen else comm
        self.count = self._sum(np.broadcast_to(np.float64(1), self.x.shape))
        self.divisor = 1 if operator == "l2_normalize" else np.maximum(self.count, 1)
        self.given: dict[str, Any] = {"weight": weight, "bias": bias}
        self.weight = 1 if weight is None else self._parameter(weight) + weight_offset
        self.bias = 0 if bias is None else self._parameter(bias)

    def moments(self) -> tuple[Array, Array]:
        """The mean (or zero) and the sum of squared deviations from it."""
        mean = self._sum(self.x) / self.divisor if self.centred else 0
        if self.centred:  # a second pass recovers what rounding the first sum lost
            mean = mean + np.nan_to_num(self._sum(self.x - self._spread(mean)) / self.divisor)
        return mean, self._sum(np.square(self.x - self._spread(mean) if self.centred else self.x))

    def statistics(
        self,
        running_mean: Array | None = None,
        running_var: Array | None = None,
        momentum: float = 0.1,
        unbiased: bool = True,
        stats: Stats | None = None,
    ) -> Stats:
        """The statistics of a forward call, which updates the running ones."""
        if stats is not None:
            return Stats(self.widened(stats[0]) if self.centred else None, self.widened(stats[1]))
        if self.frozen:
            variance = self.widened(running_var)
            return Stats(self.widened(running_mean), 1 / np.sqrt(variance + self.eps))
        mean, m2 = self.moments()
        for running, batch in (running_mean, mean), (running_var, m2 / (self.count - unbiased)):
            if running is not None:
                old = self.widened(running)
                has_enough = self.count.ravel() > (unbiased and running_var is not None)
                new = (1 - momentum) * old + momentum * batch.ravel()
                running[...] = np.where(has_enough, new, old)
        if self.eps_mode == "max":
            rstd = 1 / np.maximum(np.sqrt(m2), self.eps)
        else:
            rstd = 1 / np.sqrt(m2 / self.divisor + self.eps)
        return Stats(mean.squeeze(self.axes) if self.centred else None, rstd.squeeze(self.axes))

    def forward(self, stats: Stats) -> Array:
        z = self._affine(self._standardized(stats))
        if self.gate is None:
            return self._restored(self._kept(self.function(z)))
        return z if self.gate_first else z * self.function(self.gate)

    def backward(
        self, dy: Array, stats: Stats, *, from_output: bool = False, y: Array | None = None
    ) -> tuple[dict[str, Array | None], dict[str, float]]:
        """The gradients by name, and the size of the terms that make up each.

        The slope of a ReLU follows `y`, if that is given and shows the sign of its argument.
        """
        rstd = self._statistic(stats[1])
        standard = self.x if from_output else self._standardized(stats)
        dz = dy = self._kept(self._arranged(dy))
        z = self._affine(standard)
        if self.activation == "relu":
            dz = np.where(self.slope(z if y is None else self._arranged(y)), dy, 0)
        elif self.gate is None:
            dz = dy * self.slope(self._arranged(y) if self.keeps_sign and y is not None else z)
        elif not self.gate_first:
            dz = dy * self.function(self.gate)
        dz = self._kept(dz)
        dx = self._kept(self._through_statistics(dz * self.weight, standard, stats[1]))
        dx_term = (dy if self.gate is None else dz) * self.weight * rstd
        gradients, sizes = {}, {}
        for name, terms in ("weight", dz * standard), ("bias", dz):
            gradients[f"d{name}"] = self._gradient(name, terms)
            summed = largest(self._gradient(name, np.abs(terms)))
            sizes[f"d{name}"] = max(largest(dy), summed / 100)
        if self.skip is not None:
            gradients["dskip"], sizes["dskip"] = self._restored(dz), largest(dy)
        if self.gate is not None:
            dfactor, term = (dy * z,) * 2
            if self.gate_first:
                dfactor, term = dx * self.ungated, dx_term * self.ungated
                dx, dx_term = (each * self.function(self.gate) for each in (dx, dx_term))
            gradients["dgate"] = dfactor * self.slope(self.gate)
            sizes["dgate"] = largest(term * sigmoid(self.gate))  # the first term of either slope
        return {"dx": self._restored(dx), **gradients}, {"dx": largest(dx_term), **sizes}

    def _affine(self, standard: Array) -> Array:
        z = standard * self.weight + self.bias
        return z if self.skip is None else z + self.skip

    def _through_statistics(self, g: Array, standard: Array, rstd: Array) -> Array:
        """From the gradient of the standardized values to that of the values."""
        rstd = self._statistic(rstd)
        if self.frozen:
            return g * rstd
        m1 = self._spread(self._sum(g) / self.divisor) if self.centred else 0
        m2 = self._spread(self._sum(g * standard) / self.divisor)
        if self.eps_mode == "max":
            m2 = np.where(rstd >= 1 / self.eps, 0, m2)
        return (g - m1 - standard * m2) * rstd

    def widened(self, array: Array) -> Array:
        return np.asarray(array).astype(self.precision)

    def _sum(self, values: Array) -> Array:
        """Sums each statistic's values, leaving out those that are masked."""
        sums = self._kept(values).sum(self.axes, keepdims=True)
        if self.offsets is None:
            return self._over_ranks(sums)
        segments = [sums[begin:end].sum(0) for begin, end in itertools.pairwise(self.offsets)]
        return np.array(segments, sums.dtype).reshape(len(segments), *sums.shape[1:])

    def _spread(self, per_statistic: Array) -> Array:
        """Repeats per-segment values for each row, so that they broadcast against x."""
        if self.offsets is None:
            return per_statistic
        lengths = np.diff(self.offsets).astype(np.int64)
        return np.asarray(per_statistic).repeat(lengths, 0)

    def _kept(self, values: Array) -> Array:
        return values if self.where is None else np.where(self.where, values, 0)

    def _over_ranks(self, share: Array) -> Array:
        if self.comm is None:
            return share
        shares = self.comm.all_gather(share.ravel().view(np.uint8))
        return np.asarray(shares).view(share.dtype).sum(0).reshape(share.shape)

    def _arranged(self, array: Array) -> Array:
        array = self.widened(array)
        if not self.per_channel:
            return array
        return np.moveaxis(array, self.channel_axis, 1).reshape(self.grouped)

    def _restored(self, array: Array) -> Array:
        if not self.per_channel:
            return array
        return np.moveaxis(array.reshape(self.moved), 1, self.channel_axis)

    def _statistic(self, values: Array) -> Array:
        return self._spread(np.expand_dims(self.widened(values), self.axes))

    def _standardized(self, stats: Stats) -> Array:
        mean = self._statistic(stats[0]) if self.centred else 0
        return self._kept((self.x - mean) * self._statistic(stats[1]))

    def _parameter(self, values: Array) -> Array:
        values = self.widened(values)
        if values.ndim > (1 if self.per_channel else len(self.axes)):
            return self._broadcast_parameter(values)
        if self.per_channel:
            groups, size = self.grouped[1:3]
            return values.reshape(1, groups, size if values.size == groups * size else 1, 1)
        return values.reshape([n if a in self.axes else 1 for a, n in enumerate(self.shape)])

    def _broadcast_parameter(self, values: Array) -> Array:
        values = values.reshape((1,) * (len(self.shape) - values.ndim) + values.shape)
        if not self.per_channel:
            return values
        channels = (1, 1) if values.shape[self.channel_axis] == 1 else self.grouped[1:3]
        return values.reshape(len(values), *channels, 1)

    def _gradient(self, name: str, terms: Array) -> Array | None:
        if self.given[name] is None:
            return None
        spread = tuple(a for a, n in enumerate(self._parameter(self.given[name]).shape) if n == 1)
        return terms.sum(spread).reshape(np.shape(self.given[name]))


def largest(values: Any) -> float:
    """The largest finite magnitude, or zero."""
    values = np.abs(0 if values is None else values)
    return float(np.max(values, initial=0, where=np.isfinite(values)))
