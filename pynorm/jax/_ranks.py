"""The exchange of a batch norm whose samples lie on several devices."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from pynorm.jax._call import MESSAGES, Arrays, Call


def with_messages(
    run: Callable[[Call, Arrays], Arrays], call: Call, inputs: Arrays, axis_name: Hashable
) -> dict[str, jax.Array]:
    """The inputs, and the message of every rank along a named axis, in their order."""
    needed = inputs if call.backward else {"x": inputs["x"]}
    mine = run(call.but(results=(MESSAGES,)), needed)[MESSAGES]
    is_mine = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
    # A sum of words and zeros gathers them, and JAX knows its result to be the same on every rank.
    placed = jnp.where(is_mine[:, None, None], mine[..., None, :, :], 0)
    return {**inputs, MESSAGES: jax.lax.psum(placed, axis_name)}
