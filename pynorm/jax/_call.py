"""A call into the core, less its arrays, and what follows from their shapes."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from pynorm import _core
from pynorm._binding._results import OperandRow
from pynorm.jax._norm import Stages

# Arrays, or anything else with a shape and a dtype, by their names in the core's table of operands.
Arrays: TypeAlias = Mapping[str, Any]
# Named axes with their sizes, which JAX no longer tells in the backward pass of a vmap.
Ranks: TypeAlias = tuple[tuple[Hashable, int], ...]

Y, TOTAL, SCALE, MEAN, RSTD = "y", "total", "scale", "mean", "rstd"
RUNNING = ("running_mean", "running_var")
# These select each statistic's values. A mask has all the axes of x, some with a length of 1.
SELECTORS = WHERE, SEGMENTS = "where", "segments"
MESSAGES = "messages"  # of a synchronized batch norm: one rank's as a result, everyone's as input

_FORWARD, _BACKWARD = (
    _core.table(backward) | {MESSAGES: OperandRow(_core.XLA_MESSAGES_ROW, "messages", True, None)}
    for backward in (False, True)
)


def selectors(inputs: Arrays) -> Arrays:
    """What every call on the same x must be given too."""
    return {name: inputs[name] for name in SELECTORS if name in inputs}


def _as_words(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """JAX has no float64 by default, so our own such values travel as pairs of opaque words."""
    return jax.ShapeDtypeStruct((*shape, 2), np.uint32)


_Described: TypeAlias = dict[str, tuple[str, tuple[Any, ...]]]  # dtypes and shapes


def _with_lengths(arrays: _Described, replacements: Mapping[Any, Any]) -> _Described:
    return {
        name: (dtype, tuple(replacements.get(length, length) for length in shape))
        for name, (dtype, shape) in arrays.items()
    }


def _with_more_offsets(arrays: _Described, more: int) -> _Described:
    if SEGMENTS not in arrays:
        return arrays
    dtype, shape = arrays[SEGMENTS]
    return {**arrays, SEGMENTS: (dtype, tuple(length + more for length in shape))}


@dataclasses.dataclass(frozen=True)
class Call:
    options: tuple[int, ...]
    results: tuple[str, ...]
    backward: bool = False
    # Leading axes that every array has, and along which the handler loops. They come from vmap, and
    # keep their names if they are among the ranks, so that a derivative can exchange along them.
    repeated_axes: tuple[Hashable, ...] = ()
    copy_dtype: str | None = None  # of the result dx_copy
    stages: Stages = Stages()  # noqa: RUF009  (immutable)
    ranks: Ranks = ()  # that share a batch norm's statistics

    def but(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def repeats(self) -> int:
        return len(self.repeated_axes)

    def mapped_over(self, axis_name: Hashable) -> "Call":
        """With one more leading axis."""
        name = axis_name if self._exchanges_along(axis_name) else None
        return self.but(repeated_axes=(name, *self.repeated_axes))

    def alike_along(self, axis_name: Hashable) -> "Call":
        """Ranks that all hold the same have the derivatives of one."""
        if not self._exchanges_along(axis_name):
            return self
        return self.but(ranks=tuple(rank for rank in self.ranks if rank[0] != axis_name))

    def _exchanges_along(self, axis_name: Hashable) -> bool:
        return axis_name in dict(self.ranks) and axis_name not in self.repeated_axes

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
        if MESSAGES in self.results:  # the counts, and two values per channel
            channels = x.shape[self.parameter_axes(x.ndim)[0]]
            counts = channels if WHERE in inputs and channels != 0 else 1
            return {MESSAGES: _as_words((*leading, counts + 2 * channels))}
        traced = {
            name: ("float64", array.shape[self.repeats : -1])
            if name in (MEAN, RSTD)
            else (array.dtype.name, array.shape[self.repeats :])
            for name, array in inputs.items()
            if name != MESSAGES
        }
        if self.copy_dtype:
            traced["dx_copy"] = self.copy_dtype, x.shape[self.repeats :]
        found = self._ask_the_core(traced, MESSAGES in inputs)
        return {
            name: _as_words(leading + shape)
            if name in (MEAN, RSTD)
            else jax.ShapeDtypeStruct(leading + shape, np.dtype(dtype))
            for name, (dtype, shape) in found.items()
        }

    def _ask_the_core(self, inputs: _Described, is_synchronized: bool) -> _Described:
        """It gets a number for each symbolic length. The handler checks the real ones later."""
        inputs = _with_more_offsets(inputs, -1)  # the statistics' length is the one to number
        lengths = dict.fromkeys(length for _, shape in inputs.values() for length in shape)
        step = max(self.stages.groups * (self.stages.block or 1), 1)
        unused = (number for number in itertools.count(2 * step, step) if number not in lengths)
        numbers = dict(zip(filter(jax.export.is_symbolic_dim, lengths), unused, strict=False))
        given = _with_more_offsets(_with_lengths(inputs, numbers), 1)
        try:
            found = _core.describe(self.norm, self.backward, given, self.results, is_synchronized)
        except ValueError as error:
            if not numbers:
                raise
            raise ValueError(f"{error} (with the symbolic lengths taken as {numbers})") from None
        found = _with_lengths(found, {number: symbol for symbol, number in numbers.items()})
        if SCALE in found and self.stages.block:
            *rows, width = inputs["x"][1]
            found[SCALE] = found[SCALE][0], (*rows, width // self.stages.block)
        return found

    def ignored_by(self, result: str) -> set[str]:
        """The inputs that a result does not depend on."""
        inputs, stages = set(self.rows), self.stages
        if result == TOTAL:
            return inputs - {"x", "residual"}
        if result in RUNNING:
            return inputs - {"x", WHERE, MESSAGES, result}
        if result in (MEAN, RSTD):
            used = {"x", "residual", *SELECTORS, MESSAGES, *["gate"] * stages.gate_first}
            return inputs - (used if self.norm.training else set(RUNNING))
        if not self.backward:
            return set(RUNNING) if self.norm.training else set()
        if result in ("dx", "dx_copy", MESSAGES):
            return set() if stages.activation else {"bias", "skip"}
        if stages.activation or result == "dgate":
            return {"dtotal"}
        if result == "dweight":
            return {"dtotal", "weight", "bias", "skip"}
        return inputs - {"dy", *SELECTORS}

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
        apart = _core.GROUPS, _core.OFFSETS
        return [None if a is None or a in apart else self.repeats + a for a in axes]
