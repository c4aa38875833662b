"""A call into the core, less its arrays, and what follows from their shapes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from pynorm import _core

# Arrays, or anything else with a shape and a dtype, by their names in the core's table of operands.
Arrays: TypeAlias = Mapping[str, Any]

Y, TOTAL, SCALE = "out (y)", "out (total)", "out (scale)"
MEAN, RSTD = "stats.mean", "stats.rstd"
RUNNING = ("running_mean", "running_var")
MESSAGES = "messages"  # of a synchronized batch norm: one rank's as a result, everyone's as input


class Row(NamedTuple):
    number: int
    rule: str  # of its shape
    model: str | None  # whose shape it has


_FORWARD, _BACKWARD = (
    {name: Row(i, rule, model) for i, (name, rule, model) in enumerate(_core.xla_table(backward))}
    | {MESSAGES: Row(_core.XLA_MESSAGES_ROW, "messages", None)}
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
    def rows(self) -> dict[str, Row]:
        return _BACKWARD if self.backward else _FORWARD

    @functools.cached_property
    def operator(self) -> str:
        return _core.xla_operator(self.options)[0]

    @functools.cached_property
    def uses_batch_statistics(self) -> bool:
        return _core.xla_operator(self.options) == ("batch", True)

    def describe(self, inputs: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        """The results' shapes and dtypes. Bad arguments raise what they do in a plain call."""
        x = inputs["x"]
        leading = x.shape[: self.repeats]
        if MESSAGES in self.results:  # a count, and two values per channel
            (channel_axis,) = self.parameter_axes(x.ndim)
            return {MESSAGES: _as_words((*leading, 1 + 2 * x.shape[channel_axis]))}
        traced = [
            (self.rows[name].number, "float64", array.shape[self.repeats : -1])
            if name in (MEAN, RSTD)
            else (self.rows[name].number, array.dtype.name, array.shape[self.repeats :])
            for name, array in inputs.items()
            if name != MESSAGES
        ]
        rows = [self.rows[name].number for name in self.results]
        if self.copy_dtype:
            traced.append((self.rows["dx_copy"].number, self.copy_dtype, x.shape[self.repeats :]))
        found = _core.xla_trace(self.options, self.backward, MESSAGES in inputs, traced, rows)
        return {
            name: _as_words(leading + shape)
            if name in (MEAN, RSTD)
            else jax.ShapeDtypeStruct(leading + shape, np.dtype(dtype))
            for name, (dtype, shape) in zip(self.results, found, strict=True)
        }

    def parameter_axes(self, ndim: int) -> list[int]:
        """The axes of an x of `ndim` that a parameter has, unless it has more."""
        axes, _ = _core.xla_axes(self.options, ndim - self.repeats)
        return [self.repeats + axis for axis in axes]

    def statistics_axes(self, ndim: int) -> list[int | None]:
        """Those that the statistics have, with None for the groups."""
        _, axes = _core.xla_axes(self.options, ndim - self.repeats)
        return [None if axis is None else self.repeats + axis for axis in axes]

    def axes_in_x(self, name: str, ndim: int, x_ndim: int) -> list[int | None]:
        """For each axis of an operand, the axis of x that it lies along, if one."""
        rule, own = self.rows[name].rule, ndim - self.repeats
        axes: list[int | None] = [*range(self.repeats)]
        if rule == "statistic":
            axes += self.statistics_axes(x_ndim)
        elif rule == "parameter" and own == len(plain := self.parameter_axes(x_ndim)):
            axes += plain
        elif rule in ("full", "parameter", "scales"):
            axes += range(x_ndim - own, x_ndim)
        return axes + [None] * (ndim - len(axes))
