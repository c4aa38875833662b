"""A call into the core, less its arrays, and what follows from their shapes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from pynorm import _core
from pynorm._binding._results import OperandRow

# Arrays, or anything else with a shape and a dtype, by their names in the core's table of operands.
Arrays: TypeAlias = Mapping[str, Any]

Y, TOTAL, SCALE, MEAN, RSTD = "y", "total", "scale", "mean", "rstd"
RUNNING = ("running_mean", "running_var")
MESSAGES = "messages"  # of a synchronized batch norm: one rank's as a result, everyone's as input

_FORWARD, _BACKWARD = (
    _core.table(backward) | {MESSAGES: OperandRow(_core.XLA_MESSAGES_ROW, "messages", True, None)}
    for backward in (False, True)
)


def _as_words(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """JAX has no float64 by default, so our own such values travel as pairs of opaque words."""
    return jax.ShapeDtypeStruct((*shape, 2), np.uint32)


@dataclasses.dataclass(frozen=True)
class Call:
    options: tuple[int, ...]
    results: tuple[str, ...]
    backward: bool = False
    repeats: int = 0  # leading axes that every array has, and along which the handler loops
    copy_dtype: str | None = None  # of the result dx_copy

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def rows(self) -> dict[str, OperandRow]:
        return _BACKWARD if self.backward else _FORWARD

    @property
    def norm(self) -> _core.Norm:
        return _core.xla_norm(self.options)

    @functools.cached_property
    def operator(self) -> str:
        return self.norm.op

    @functools.cached_property
    def uses_batch_statistics(self) -> bool:
        return self.operator == "batch" and self.norm.training

    def describe(self, inputs: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        """The results' shapes and dtypes. Bad arguments raise what they do in a plain call."""
        x = inputs["x"]
        leading = x.shape[: self.repeats]
        if MESSAGES in self.results:  # a count, and two values per channel
            (channel_axis,) = self.parameter_axes(x.ndim)
            return {MESSAGES: _as_words((*leading, 1 + 2 * x.shape[channel_axis]))}
        traced = {
            name: ("float64", array.shape[self.repeats : -1])
            if name in (MEAN, RSTD)
            else (array.dtype.name, array.shape[self.repeats :])
            for name, array in inputs.items()
            if name != MESSAGES
        }
        if self.copy_dtype:
            traced["dx_copy"] = self.copy_dtype, x.shape[self.repeats :]
        found = _core.describe(self.norm, self.backward, traced, self.results, MESSAGES in inputs)
        return {
            name: _as_words(leading + shape)
            if name in (MEAN, RSTD)
            else jax.ShapeDtypeStruct(leading + shape, np.dtype(dtype))
            for name, (dtype, shape) in found.items()
        }

    def parameter_axes(self, ndim: int) -> list[int]:
        """The axes of an x of `ndim` that a parameter has, unless it has more."""
        return [axis for axis in self._own_axes("weight", 0, ndim) if axis is not None]

    def statistics_axes(self, ndim: int) -> list[int | None]:
        """Those that the statistics have, with None for the groups."""
        return self._own_axes(RSTD, 0, ndim)

    def axes_in_x(self, name: str, ndim: int, x_ndim: int) -> list[int | None]:
        """For each axis of an operand, the axis of x that it lies along, if one."""
        axes: list[int | None] = [*range(self.repeats)]
        if name != MESSAGES:
            axes += self._own_axes(name, ndim - self.repeats, x_ndim)
        return axes + [None] * (ndim - len(axes))

    def _own_axes(self, name: str, own_ndim: int, x_ndim: int) -> list[int | None]:
        axes = _core.axes_in_x(self.norm, self.backward, name, x_ndim - self.repeats, own_ndim)
        return [None if a is None or a == _core.GROUPS else self.repeats + a for a in axes]
