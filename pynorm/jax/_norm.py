"""An operator's options: as the words that the handler takes, and as the formula needs them."""

import operator
from typing import Any, NamedTuple

from pynorm import _core

_OF_THE_STATISTICS = ("axis", "channel_axis", "num_groups", "eps_mode", "training")


class Stages(NamedTuple):
    """What a call does besides standardizing."""

    plain: tuple[int, ...] = ()  # the options of the call that does nothing else
    weight_offset: float = 0.0
    activation: str | None = None
    negative_slope: float = 0.0
    gate_activation: str | None = None
    gate_first: bool = False
    least_norm: float = 0.0  # of an L2 norm that is clamped
    groups: int = 1
    quantizes: bool = False
    block: int | None = None

    def without_any(self) -> "Stages":
        return Stages(self.plain, least_norm=self.least_norm, groups=self.groups)


class Norm:
    """Takes and checks the arguments of `_core.norm`."""

    def __init__(self, op: str, eps: float, **options: Any) -> None:
        self._whole = _core.norm(op, eps, **options)
        self._plain = _core.norm(
            op, eps, **{n: options[n] for n in _OF_THE_STATISTICS if n in options}
        )
        block = options.get("block")
        self._stages = Stages(
            weight_offset=float(options.get("weight_offset", 0)),
            activation=options.get("activation"),
            negative_slope=float(options.get("negative_slope", 0)),
            gate_activation=options.get("gate_activation"),
            gate_first=bool(options.get("gate_first")),
            least_norm=float(eps) if options.get("eps_mode") == "max" else 0.0,
            groups=operator.index(options.get("num_groups", 1)),
            quantizes=options.get("quantizes", False),
            block=None if block is None else operator.index(block),
        )

    def for_axes(self, ndim: int) -> tuple[tuple[int, ...], Stages]:
        """For an x with so many."""
        stages = self._stages._replace(plain=_core.xla_options(self._plain, ndim))
        return _core.xla_options(self._whole, ndim), stages
