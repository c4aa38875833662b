"""What a trace starts from, and what comes of it."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from pynorm.torch._modules._layer import Then

# An input's shape, with None for each length that may be anything.
Lengths: TypeAlias = tuple[int | None, ...]
Sizes: TypeAlias = tuple[tuple[int, ...], ...]

RANKS = (3, 4, 2, 5, 1, 6)  # the commonest first
FAILS = "its forward fails on every input that was tried"
NO_NORM = "its operations are not those of any of pynorm's operators"


class Call(NamedTuple):
    """All that a forward can find out about its arguments. Its tensors have one shape."""

    lengths: Lengths
    device: torch.device
    autocast: torch.dtype | None
    arguments: tuple[torch.dtype | bool | str | None, ...]  # for a tensor, its dtype
    keywords: tuple[str, ...] = ()  # the names of the last arguments
    then: Then | None = None  # what a container applies to the result


class Variant(NamedTuple):
    """One way through a forward, for one sort of call."""

    read: Callable[[Any], tuple[Any, ...] | None]  # None for a layer that may go another way
    program: Callable[..., torch.Tensor] | None
    text: str  # what the program computes, or why there is none
    uses_the_batch: bool = False
    is_final: bool = False  # no other shape would have a program either


def sizes_of(layer: nn.Module) -> tuple[Sizes, Sizes]:
    """The shape of its first weight without axes of length 1, and attributes that may be sizes."""
    tensors = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    shapes = [
        tuple(length for length in each.shape if length != 1)
        for each in tensors
        if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and each.is_floating_point()
    ]
    given: list[Any] = [e if isinstance(e, (tuple, list)) else [e] for e in vars(layer).values()]
    sizes = [tuple(each) for each in given if all(type(n) is int and n > 0 for n in each)]
    sizes = [each for each in dict.fromkeys(sizes) if math.prod(each) > 1]
    shapes = [each for each in shapes if each and all(each)][:1]
    if shapes:  # only a number of heads matters, so that layers with an index of their own agree
        width = math.prod(shapes[0])
        sizes = [each for each in sizes if each[0] < width and width % each[0] == 0]
    return tuple(shapes), tuple(sizes)


def input_lengths(shapes: Sizes, sizes: Sizes, rank: int) -> list[tuple[Lengths, Any]]:
    """Every way to lay the layer's weight, or else its sizes, along an input's axes.

    Each comes with its fixed axes and their lengths. A wrong guess only makes a trace that fails.
    """
    found: list[Lengths] = [] if shapes else [(None,) * rank]
    for shape in shapes or sizes:
        for axes in itertools.combinations(range(rank - 1, -1 if rank == 1 else 0, -1), len(shape)):
            fixed = dict(zip(axes, reversed(shape), strict=True))
            found.append(tuple(fixed.get(axis) for axis in range(rank)))
    for width in map(math.prod, shapes):  # heads that the input or the weight keeps flat
        for last in [(width,), *((each[0], width // each[0]) for each in sizes)]:
            if len(last) < rank:
                found.append((None,) * (rank - len(last)) + last)
    return [(e, [(axis, n) for axis, n in enumerate(e) if n]) for e in dict.fromkeys(found)]
