"""The exchange of a batch norm whose samples lie on several devices."""

import math
from collections.abc import Callable, Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from pynorm.jax._call import MESSAGES, Arrays, Call

# Named axes with their sizes, which JAX no longer tells in the backward pass of a vmap.
Ranks: TypeAlias = tuple[tuple[Hashable, int], ...]


def ranks_along(axis_name: Hashable) -> Ranks:
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    return tuple((name, jax.lax.axis_size(name)) for name in names)


def with_messages(
    run: Callable[[Call, Arrays], Arrays], call: Call, inputs: Arrays, ranks: Ranks
) -> dict[str, jax.Array]:
    """The inputs, and every rank's message in their order."""
    needed = inputs if call.backward else {"x": inputs["x"]}
    mine = run(call.but(results=(MESSAGES,)), needed)[MESSAGES]
    rank = jnp.int32(0)
    for name, size in ranks:
        rank = rank * size + jax.lax.axis_index(name)
    is_mine = jnp.arange(math.prod(size for _, size in ranks)) == rank
    # A sum of words and zeros gathers them, and JAX knows its result to be the same on every rank.
    placed = jnp.where(is_mine[:, None, None], mine[..., None, :, :], 0)
    return {**inputs, MESSAGES: jax.lax.psum(placed, tuple(name for name, _ in ranks))}
