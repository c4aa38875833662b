"""Sums over segments of rows, and their transpose, for the formula.

A scatter adds one row after another, which loses float32's digits in a long segment. So both go
by way of pieces: the rows that a segment has in one block.
"""

import jax
import jax.numpy as jnp

from pynorm.jax._sharding import replicated

_BLOCK = 1024


def _owners(offsets: jax.Array, length: int) -> jax.Array:
    """The segment of each place."""
    starts = jnp.zeros(length, offsets.dtype).at[offsets].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=offsets.dtype) - 1


def _pieces(offsets: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The piece of each row, and the segment of each piece.

    There is a spare one of both, since JAX cannot index a symbolic length that may be 0.
    """
    offsets = replicated(offsets)
    first_pieces = jnp.arange(offsets.shape[0], dtype=offsets.dtype) + offsets // _BLOCK
    return (
        _owners(offsets, rows) + jnp.arange(rows, dtype=offsets.dtype) // _BLOCK,
        _owners(first_pieces, offsets.shape[0] + rows // _BLOCK),
    )


def sums(values: jax.Array, offsets: jax.Array) -> jax.Array:
    pieces, segments = _pieces(offsets, values.shape[0])
    per_piece = jax.ops.segment_sum(replicated(values), pieces, segments.shape[0])
    return jax.ops.segment_sum(per_piece, segments, offsets.shape[0])[:-1]


def spread(per_segment: jax.Array, offsets: jax.Array, rows: int) -> jax.Array:
    pieces, segments = _pieces(offsets, rows)
    with_spare = jnp.pad(replicated(per_segment), ((0, 1), (0, 0)))
    return jnp.take(jnp.take(with_spare, segments, 0), pieces, 0)
