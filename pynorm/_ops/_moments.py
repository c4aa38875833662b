"""Statistics of data that comes in pieces."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pynorm import _core
from pynorm._binding._results import Array, Stats
from pynorm._ops import _channel_norms, _feature_norms

_KINDS: dict[Callable[..., Any], str] = {
    _feature_norms.layer_norm: "layer",
    _feature_norms.rms_norm: "rms",
    _feature_norms.l2_normalize: "l2",
    _channel_norms.group_norm: "group",
    _channel_norms.instance_norm: "instance",
    _channel_norms.batch_norm: "batch",
}
_OPTIONS = ("axis", "eps_mode", "num_groups", "channel_axis")
_WRITTEN_OR_GIVEN = ("out", "running_mean", "running_var", "stats")


class Origin(NamedTuple):
    """What pieces must have in common, beside their shape."""

    operator: str
    eps: float
    eps_mode: str
    axis: tuple[int, ...]  # of a feature norm, counted from the end


def origin_of(operator: str, options: Mapping[str, Any], ndim: int) -> Origin:
    axes = sorted(int(axis) % ndim - ndim for axis in np.atleast_1d(options.get("axis", ())))
    return Origin(operator, float(options["eps"]), options.get("eps_mode", "add"), tuple(axes))


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """What `moments` has found: float64 arrays of the statistics' shape. `+` and `sum` merge them.

    RMS and L2 have no `mean`. Their `var` is the mean of x², or for L2 the sum.
    """

    count: Array
    mean: Array | None
    var: Array
    _origin: tuple[Any, ...] = dataclasses.field(repr=False)  # a plain tuple, for pickles

    @property
    def stats(self) -> Stats:
        """The statistics that the operator would return on all the pieces together."""
        origin = Origin(*self._origin)
        with _quietly(self.var):
            if origin.eps_mode == "max":
                return Stats(None, _as_array(1 / (self.var**0.5).clip(origin.eps, None)))
            mean = None if self.mean is None else _as_array(self.mean + 0)  # a copy
            return Stats(mean, _as_array(1 / (self.var + origin.eps) ** 0.5))

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        self._expect_alike(other)
        count, mean = self.count + other.count, None
        with _quietly(self.var):
            mine, theirs = (each.count / count.clip(1, None) for each in (self, other))
            if Origin(*self._origin).operator == "l2_normalize":
                var = self.var + other.var
            else:
                var = self.var * mine + other.var * theirs
            if self.mean is not None:  # Chan's update, in the form that keeps a constant exact
                delta = other.mean - self.mean
                mean = _as_array(self.mean + delta * theirs)
                var = var + (delta * mine) * (delta * theirs)
        return Moments(_as_array(count), mean, _as_array(var), self._origin)

    def __radd__(self, other: int) -> "Moments":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _expect_alike(self, other: "Moments") -> None:
        def traits(moments: Moments) -> dict[str, object]:
            count = moments.count
            place = f"{type(count).__name__} on {getattr(count, 'device', 'cpu')}"
            shape = tuple(count.shape)
            return Origin(*moments._origin)._asdict() | {"shape": shape, "kind of array": place}

        theirs = traits(other)
        for name, mine in traits(self).items():
            if mine != theirs[name]:
                raise ValueError(
                    f"these moments do not belong together: their {name} is {mine!r} in one "
                    f"and {theirs[name]!r} in the other"
                )


def _quietly(values: Array) -> contextlib.AbstractContextManager[Any]:
    """Only NumPy warns of NaN and infinities, and torch.compile cannot trace its context."""
    return np.errstate(all="ignore") if isinstance(values, np.ndarray) else contextlib.nullcontext()


def _as_array(values: Array) -> Array:
    """Turns a NumPy scalar, which arithmetic makes of a 0-d array, back into an array."""
    return np.asarray(values) if isinstance(values, np.generic) else values


def moments_arguments(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those of the operator's arguments that decide its statistics, with their defaults."""
    if not any(operator is each for each in _KINDS):
        names = ", ".join(each.__name__ for each in _KINDS)
        raise TypeError(f"operator must be one of pynorm's {names}; got {operator!r}")
    if operator is _channel_norms.batch_norm:
        kwargs.setdefault("training", True)
    bound = inspect.signature(operator).bind(*args, **kwargs)
    for name in _WRITTEN_OR_GIVEN:
        if bound.arguments.get(name) is not None:
            raise TypeError(f"moments only measures x, so it does not take {name}")
    bound.apply_defaults()
    wanted = ("x", "eps", "where", "segments", *_OPTIONS)
    return {name: value for name, value in bound.arguments.items() if name in wanted}


def moments(operator: Callable[..., Any], x: Array, /, *args: Any, **kwargs: Any) -> Moments:
    """The count, mean and variance that `operator(x, *args, **kwargs)` would find in x.

    It reads x once and computes no y, so weights and activations play no part. Add the results for
    the pieces of an array, and pass their `stats` to the operator on each piece.

    >>> pieces = [1.0, 3.0], [5.0, 7.0]
    >>> total = sum(pynorm.moments(pynorm.layer_norm, piece, eps=4) for piece in pieces)
    >>> total.var, pynorm.layer_norm(pieces[0], stats=total.stats).round(2)
    (array(5.), array([-1.  , -0.33]))
    """
    given = moments_arguments(operator, x, *args, **kwargs)
    options = {name: given[name] for name in _OPTIONS if name in given}
    norm = _core.norm(_KINDS[operator], given["eps"], **options)
    count, mean, var = norm.moments(x, where=given["where"], segments=given.get("segments"))
    ndim = len(count.shape) + np.size(given.get("axis", ()))
    return Moments(count, mean, var, tuple(origin_of(operator.__name__, given, ndim)))
