"""Finds out by experiment which of our operators a layer of an unknown class computes, if any."""

from collections.abc import Iterator
from typing import Protocol, TypeAlias

import torch

from pynorm.torch._convert import _guesses
from pynorm.torch._convert._recipe import LAYOUTS, Lengths, Recipe
from pynorm.torch._convert._trial import (
    Dtypes,
    Outcome,
    Subject,
    Trial,
    are_close,
    asking_no_ranks,
    gradients,
    is_failure,
)
from pynorm.torch._convert._watcher import Mismatch, Unsafe, Watcher

_SCALES = (1e-3, 1e-6, 1e-9, 1.0, 1e6)  # small ones show eps and its place, large ones clamps
_SCALES_OF_16_BITS = (1.0, 2.0**-8)  # whose squares float16 still holds
_DIFFERS = "its results or gradients are not those of any of pynorm's operators"


class Finding(Protocol):
    @property
    def recipe(self) -> Recipe: ...

    def result_dtype(self, dtypes: Dtypes) -> torch.dtype:
        """Raises Mismatch unless the layer follows the recipe for these too."""


# For each number of axes, the recipes that a layer follows, or why there is none.
Verdicts: TypeAlias = dict[int, list[Finding] | Mismatch]


class _Probed:
    def __init__(self, recipe: Recipe, trial: Trial, watcher: Watcher) -> None:
        self.recipe, self._trial, self._watcher = recipe, trial._replace(is_small=True), watcher
        self._known: dict[Dtypes, torch.dtype] = {}

    def result_dtype(self, dtypes: Dtypes) -> torch.dtype:
        if dtypes not in self._known:
            self._known[dtypes] = self._try(dtypes)
        return self._known[dtypes]

    def _try(self, dtypes: Dtypes) -> torch.dtype:
        for scale in _SCALES_OF_16_BITS:
            trial = self._trial._replace(dtypes=dtypes, scale=scale)
            theirs = trial.theirs(self.recipe, Watcher(self._watcher, trial.subject.is_trusted))
            if not trial.are_alike(theirs, trial.ours(self.recipe, self.recipe)):
                raise Mismatch("its forward computes something else")
        return theirs.y.dtype


def probe(subject: Subject, is_gated: bool, training: bool) -> Verdicts:
    verdicts: Verdicts = {}
    for rank in _guesses.RANKS:
        findings: list[Finding] = []
        mismatches = []
        for lengths in _guesses.input_lengths(subject.sketch, rank):
            if any(_covers(each.recipe.lengths, lengths) for each in findings):
                continue
            try:
                findings.append(_find(Trial(subject, is_gated, training, lengths)))
            except Unsafe as unsafe:
                return dict.fromkeys(_guesses.RANKS, Mismatch(str(unsafe)))
            except Mismatch as mismatch:
                mismatches.append(type(mismatch)(*mismatch.args))  # without its frames
        verdicts[rank] = findings or most_telling(mismatches)
    return verdicts


def most_telling(mismatches: list[Mismatch]) -> Mismatch:
    return min(mismatches, key=lambda each: (is_failure(each), str(each) == _DIFFERS))


def _covers(general: Lengths, special: Lengths) -> bool:
    return all(one in (None, other) for one, other in zip(general, special, strict=True))


def _find(trial: Trial) -> Finding:
    is_trusted, reads = trial.subject.is_trusted, trial.subject.reads
    watcher, earlier_reads = Watcher(is_trusting=is_trusted), set(reads)
    rough = trial._replace(scale=30.0)  # at which eps hardly matters
    reads.clear()
    try:
        if is_trusted:
            first = rough.theirs(None, watcher)
        else:
            first = asking_no_ranks(watcher, lambda: rough.theirs(None, watcher))
    finally:
        own_reads = set(reads)
        reads.update(earlier_reads)
    for guess in _rough_matches(rough, first, own_reads):
        for recipe in _guesses.constants(trial.subject.sketch, own_reads, guess):
            if not _holds_at_every_scale(trial, recipe):
                continue
            if not trial._replace(is_small=True).agrees(recipe, Watcher(watcher, is_trusted)):
                raise Mismatch("its results depend on the lengths of its input")
            return _Probed(_with_layout(trial, recipe), trial, watcher)
    raise Mismatch(_DIFFERS)


def _holds_at_every_scale(trial: Trial, recipe: Recipe) -> bool:
    if not all(trial._replace(scale=scale).agrees(recipe) for scale in _SCALES):
        return False
    # Only zeros tell no eps at all from one that is too small for the other scales.
    zeros = trial._replace(scale=0.0, is_small=True)
    theirs = zeros.theirs(recipe)
    return bool(theirs.y.isnan().any()) or zeros.are_alike(theirs, zeros.ours(recipe, recipe))


def _rough_matches(trial: Trial, first: Outcome, reads: set[str]) -> Iterator[Recipe]:
    """The guesses whose y is near the layer's."""
    largest = torch.zeros(first.y.numel(), dtype=torch.float32)
    largest[first.y.argmax()] = 1  # which no ReLU has cut off
    extents = _guesses.extents_of(gradients(first, largest.view(first.y.shape))[0])
    sketch = trial.subject.sketch
    for guess in _guesses.recipes(
        sketch, reads, trial.lengths, trial.shape(), extents, trial.is_gated
    ):
        ours = trial.ours(guess, None)
        if ours is not None and are_close(first.y, ours.y, 1e-2):
            yield guess._replace(tail=first.tail)


def _with_layout(trial: Trial, recipe: Recipe) -> Recipe:
    """The one whose strides are the layer's, above all for contiguous and channels-last inputs."""
    axes = tuple(range(len(trial.lengths)))
    orders = dict.fromkeys([axes, (0, *axes[2:], *axes[1:2]), (*axes[1:2], 0, *axes[2:])])
    strides = {}
    for order in orders:
        try:
            theirs = trial._replace(order=order).theirs(recipe)
        except Mismatch as mismatch:
            if is_failure(mismatch):  # such as a view that needs a contiguous input
                continue
            raise
        if not trial._replace(order=order).are_alike(
            theirs, trial._replace(order=order).ours(recipe, recipe)
        ):
            raise Mismatch("its results depend on the layout of its input")
        strides[order] = theirs.y.stride()

    best, best_matches = recipe, [False]
    for layout in LAYOUTS:
        if layout == "innermost" and not _can_move_axis(recipe):
            continue
        guess = recipe._replace(layout=layout)
        results = {order: trial._replace(order=order).ours(guess, guess) for order in strides}
        matches = [
            ours is not None and ours.y.stride() == strides[o] for o, ours in results.items()
        ]
        if all(matches):
            return guess
        if matches > best_matches:
            best, best_matches = guess, matches
    return best


def _can_move_axis(recipe: Recipe) -> bool:
    is_feature_norm = recipe.norm.kind in ("layer", "rms", "l2")
    return is_feature_norm and len(recipe.norm.axes) == len(recipe.parameter_shape) == 1
