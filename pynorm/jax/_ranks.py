"""The exchange of a batch norm whose samples lie on several devices."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from pynorm.jax._call import MESSAGES, Arrays, Call, Ranks, selectors


def ranks_along(axis_name: Hashable) -> Ranks:
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    return tuple((name, jax.lax.axis_size(name)) for name in names)


def with_messages(
    run: Callable[[Call, Arrays], Arrays], call: Call, inputs: Arrays, ranks: Ranks
) -> dict[str, jax.Array]:
    """The inputs, and every rank's message in their order."""
    needed = inputs if call.backward else {"x": inputs["x"], **selectors(inputs)}
    messages = run(call.but(results=(MESSAGES,)), needed)[MESSAGES][..., None, :, :]
    for name, size in reversed(ranks):
        is_mine = jnp.arange(size, dtype=jnp.int32) == jax.lax.axis_index(name)
        is_mine = is_mine.reshape(*[1] * call.repeats, size, 1, 1, 1)
        # A sum of words and zeros gathers them, and JAX knows it to be the same on every rank.
        placed = jnp.where(is_mine, messages[..., None, :, :, :], 0)
        messages = jax.lax.collapse(jax.lax.psum(placed, name), call.repeats, call.repeats + 2)
    return {**inputs, MESSAGES: messages}
