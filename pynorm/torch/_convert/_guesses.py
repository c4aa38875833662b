"""The inputs that a layer may take, and the recipes that it may follow. Trials decide."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from pynorm.torch._convert._recipe import Lengths, Recipe
from pynorm.torch._convert._sketch import Sketch
from pynorm.torch._formula import GATES
from pynorm.torch._norm import Norm

RANKS = (1, 2, 3, 4, 5)
_WIDEST = 1 << 17
_USUAL_EPS = (
    1e-5,
    1e-6,
    1e-3,
    1e-8,
    1e-12,
    2.0**-23,
)  # for layers that keep theirs in no attribute
_EPS_OF_NORMALIZE = 1e-12


def size_attributes(sketch: Sketch) -> dict[str, tuple[int, ...]]:
    """Those that may be a width or a shape."""
    found = {}
    for name, value in sketch.attributes.items():
        sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
        if (
            all(type(each) is int and each > 0 for each in sizes)
            and 1 < math.prod(sizes) <= _WIDEST
        ):
            found[name] = sizes
    return found


def input_lengths(sketch: Sketch, rank: int) -> list[Lengths]:
    """Every way to lay the layer's parameters, or else its sizes, along an input's axes."""
    sizes = list(size_attributes(sketch).values())
    shapes = [
        tuple(length for length in slot.shape if length != 1)
        for slot in sketch.slots.values()
        if slot.dtype.is_floating_point and slot.shape.numel() > 1
    ]
    found: list[Lengths] = [(None,) * rank]
    for shape in dict.fromkeys(shapes[:1] or sizes):
        for axes in itertools.combinations(range(rank - 1, -1 if rank == 1 else 0, -1), len(shape)):
            fixed = dict(zip(axes, reversed(shape), strict=True))
            found.append(tuple(fixed.get(axis) for axis in range(rank)))
    for width in map(math.prod, shapes[:1]):  # heads that the input or the weight keeps flat
        heads = [size[0] for size in sizes if size[0] < width and width % size[0] == 0]
        for last in [(width,), *((each, width // each) for each in heads)]:
            if len(last) < rank:
                found.append((None,) * (rank - len(last)) + last)
    return list(dict.fromkeys(found))


def extents_of(dx: Tensor) -> list[int]:
    """From the gradient of one element of y: how far its statistic reaches along each axis."""
    return [len(each.unique()) for each in dx.nonzero(as_tuple=True)]


def recipes(
    sketch: Sketch,
    reads: set[str],
    lengths: Lengths,
    shape: Sequence[int],
    extents: Sequence[int],
    is_gated: bool,
) -> Iterator[Recipe]:
    """All but eps, momentum, layout and tail. Each tensor that the forward reads gets a role."""
    slots = {name: slot for name, slot in sketch.slots.items() if name in reads}
    names = [name for name, slot in slots.items() if slot.dtype.is_floating_point]
    counters = [name for name in slots if name not in names]
    width = math.prod(length or 1 for length in lengths)
    if len(names) > 4 or any(slots[name].shape.numel() != width for name in names):
        return
    forms = list(_feature_forms(lengths, shape, extents, bool(names), is_gated))
    if not is_gated and (not names or width == lengths[1 % len(lengths)]):
        channel_forms = list(_channel_forms(lengths, shape, extents))
        forms = channel_forms + forms if len(shape) > 2 else forms + channel_forms
    for form in forms:
        counter = counters[0] if counters and form.uses_the_batch() else None
        for roles in _roles(form.norm, names):
            for offset in (0.0, 1.0) if "weight" in roles and form.norm.kind != "batch" else (0.0,):
                norm = form.norm._replace(weight_offset=offset)
                yield form._replace(norm=norm, counter=counter, **roles)  # type: ignore[arg-type]


def _roles(norm: Norm, names: list[str]) -> Iterator[dict[str, str]]:
    affine: list[tuple[str, ...]] = [(), ("weight",), ("bias",), ("weight", "bias")]
    if norm.kind == "l2" or norm.gate_activation:
        affine = affine[: 1 if norm.kind == "l2" else 2]
    choices = [] if norm.kind == "batch" and not norm.training else affine
    if norm.kind == "batch":
        choices = choices + [(*each, "running_mean", "running_var") for each in affine]
    for roles in choices:
        if len(roles) == len(names):
            for order in itertools.permutations(names):
                yield dict(zip(roles, order, strict=True))


def _channel_forms(
    lengths: Lengths, shape: Sequence[int], extents: Sequence[int]
) -> Iterator[Recipe]:
    if len(shape) < 2 or not extents[1]:
        return
    spans_positions = list(extents[2:]) == list(shape[2:])
    has_groups = extents[1] == shape[1] if lengths[1] is None else shape[1] % extents[1] == 0
    if all(extent == 1 for extent in extents):
        norm = Norm("batch", 0.0, training=False)
    elif spans_positions and extents[0] == shape[0] and extents[1] == 1:
        norm = Norm("batch", 0.0)
    elif spans_positions and extents[0] == 1 and has_groups:
        norm = Norm("group", 0.0, num_groups=shape[1] // extents[1])
    else:
        return
    for activation in None, "relu", "silu", "gelu", "gelu_tanh":
        yield Recipe(norm._replace(activation=activation), lengths, parameter_shape=(shape[1],))


def _feature_forms(
    lengths: Lengths,
    shape: Sequence[int],
    extents: Sequence[int],
    has_parameters: bool,
    is_gated: bool,
) -> Iterator[Recipe]:
    parts = [axis for axis, extent in enumerate(extents) if 1 < extent < shape[axis]]
    sizes, spans, split = [length or 1 for length in lengths], [each > 1 for each in extents], None
    for axis in parts:
        if len(parts) > 1 or lengths[axis] is None or shape[axis] % extents[axis]:
            return
        split = (axis, shape[axis] // extents[axis])
        sizes[axis : axis + 1] = split[1], extents[axis]
        spans.insert(axis, False)
    axes = tuple(axis - len(spans) for axis, is_spanned in enumerate(spans) if is_spanned)
    if not axes or (spans[0] and len(spans) > 1):
        return
    along_axes = tuple(sizes[axis] for axis in axes)
    if not has_parameters or (1 not in along_axes and math.prod(along_axes) == math.prod(sizes)):
        parameter_shape = along_axes
    else:  # they broadcast, for which they need more axes than are normalized
        first = next(axis for axis, size in enumerate(sizes) if size > 1)
        parameter_shape = tuple(sizes[min(first, len(sizes) - len(axes) - 1) :])
    norms = [Norm(kind, 0.0, axes) for kind in ("rms", "layer", "l2")]
    if is_gated:
        gates = itertools.product(GATES, (False, True))
        norms = [norms[0]._replace(gate_activation=a, gate_first=first) for a, first in gates]
    for norm in norms:
        yield Recipe(norm, lengths, parameter_shape=parameter_shape, split=split)


def constants(sketch: Sketch, reads: set[str], recipe: Recipe) -> Iterator[Recipe]:
    """The recipe with each eps and momentum that it may have."""
    names = [
        name
        for name in sorted(reads)
        if type(value := sketch.value_of(name)) in (float, int) and 0 <= value <= 1
    ]
    choices: list[str | float] = [*sorted(names, key=sketch.value_of), *_USUAL_EPS]
    if recipe.norm.kind == "rms" and recipe.parameter_shape:
        # F.normalize times the root of the width, but for rows whose norm is near its eps.
        choices.append(_EPS_OF_NORMALIZE**2 / math.prod(recipe.parameter_shape))
    tracks = recipe.uses_the_batch() and recipe.running_mean is not None
    for eps in choices:
        momenta = [*(name for name in names if name != eps), None] if tracks else [None]
        for momentum in momenta:
            yield recipe._replace(eps=eps, momentum=momentum)
