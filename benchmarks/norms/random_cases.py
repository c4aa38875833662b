"""Shapes that nothing was tuned for."""

import dataclasses
import itertools
import math
import random

from benchmarks.norms.cases import CHANNEL_NORMS, Norm

_FEATURE_NORMS = ("layer_norm", "rms_norm", "l2_normalize", "add_layer_norm", "add_rms_norm")
_DTYPES = ("float32", "float32", "float64", "float16", "bfloat16")
_VALUES = {"cpu": (2**15, 2**23.5), "cuda": (2**19, 2**26.5)}  # the fewest and the most


class _Shapes:
    """Draws cases of about `size` values, with every length on a logarithmic scale."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def length(self, low: float, high: float) -> int:
        return max(1, round(2 ** self.rng.uniform(math.log2(low), math.log2(max(high, low)))))

    def divisor(self, number: int) -> int:
        return self.rng.choice([n for n in range(1, number + 1) if number % n == 0])

    def feature_norm(self, operator: str, size: int) -> Norm:
        reduced = self.length(3, min(size, 32768))
        if self.rng.random() < 0.65:
            return Norm(operator, (max(1, size // reduced), reduced))
        inner = self.length(2, size / reduced)
        return Norm(operator, (max(1, size // reduced // inner), reduced, inner), axis=1)

    def channel_norm(self, operator: str, size: int) -> Norm:
        rng, channels = self.rng, self.length(1, 2048)
        samples = rng.choice([1, self.length(2, min(256, size / channels / 4))])
        height = max(2, round(math.sqrt(size / channels / samples)))
        positions = (height, height + rng.choice([0, 0, 1, 3]))
        last = rng.random() < 0.5
        return Norm(
            operator,
            (samples, *positions, channels) if last else (samples, channels, *positions),
            axis=-1 if last else 1,
            groups=rng.choice([1, self.divisor(channels)]) if operator == "group_norm" else None,
            activation=rng.choice([None, None, "relu", "silu"]),
            training=operator != "batch_norm" or rng.random() < 0.6,
        )

    def few_values(self, size: int) -> Norm:
        """Under 20 values per statistic."""
        few, channels = self.length(3, 19), self.length(16, 512)
        choices = [
            Norm(self.rng.choice(_FEATURE_NORMS), (size // few, few)),
            Norm("instance_norm", (size // few // channels, channels, few), axis=1),
            Norm("batch_norm", (few, size // few), axis=1),
        ]
        return self.rng.choices(choices, weights=(2, 1, 1))[0]

    def few_columns(self, size: int) -> Norm:
        """Under 16 statistics side by side in memory."""
        few, rows = self.length(2, 15), self.length(32, 4096)
        shape = (size // rows // few, rows, few)
        if self.rng.random() < 0.5:
            return Norm(self.rng.choice(_FEATURE_NORMS), shape, axis=1)
        return Norm(self.rng.choice(["instance_norm", "batch_norm"]), shape)

    def tiny_samples(self, size: int) -> Norm:
        """Channels-last group norm of a few positions."""
        groups = self.length(1, 4)
        sample = (self.length(1, 3), self.length(2, 3), groups * self.length(2, 4))
        return Norm("group_norm", (size // math.prod(sample), *sample), groups=groups)

    def many_channels(self, size: int) -> Norm:
        """Group norm with nothing but channels."""
        samples, groups = self.length(1, 8), self.rng.choice([1, self.length(2, 32)])
        channels = size // samples // groups * groups
        return Norm("group_norm", (samples, channels), axis=1, groups=groups)


def draw(count: int, seed: int, device: str) -> list[Norm]:
    """Every fourth is of a kind that is hard to vectorize."""
    shapes, sizes = _Shapes(seed), _VALUES[device]
    operators = itertools.cycle([*_FEATURE_NORMS, *CHANNEL_NORMS, "group_norm", "batch_norm"])
    awkward = itertools.cycle(
        [shapes.few_values, shapes.few_columns, shapes.tiny_samples, shapes.many_channels]
    )
    cases = []
    for index in range(count):
        if index % 4 == 3:  # large enough to be held against the floor
            case = next(awkward)(shapes.length(max(sizes[0], 2**19.5), sizes[1]))
        else:
            operator = next(operators)
            make = shapes.channel_norm if operator in CHANNEL_NORMS else shapes.feature_norm
            case = make(operator, shapes.length(*sizes))
        cases.append(dataclasses.replace(case, dtype=shapes.rng.choice(_DTYPES)))
    return cases
