"""Trains a small residual network to tell three spirals apart. Needs JAX.

    python examples/train_with_jax.py

The batch is spread over all of JAX's devices; try JAX_NUM_CPU_DEVICES=4.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pynorm.jax

WIDTH, BLOCKS, CLASSES, STEPS = 32, 2, 3, 300
rng = np.random.default_rng(0)


def spirals(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 5 * radius + 2 * np.pi * labels / CLASSES + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), labels


def initial_parameters() -> dict[str, Any]:
    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.normal(0, rows**-0.5, (rows, columns))

    ones, zeros = np.ones(WIDTH), np.zeros(WIDTH)
    blocks = [(matrix(WIDTH, WIDTH), matrix(WIDTH, WIDTH), ones) for _ in range(BLOCKS)]
    stem = matrix(2, WIDTH), ones, zeros
    return {"stem": stem, "blocks": blocks, "head": matrix(WIDTH, CLASSES)}


def model(parameters: Any, running: Any, points: jax.Array, training: bool) -> tuple[Any, Any]:
    """The logits, and the running statistics after this batch."""
    embed, weight, bias = parameters["stem"]
    state = {"running_mean": running[0], "running_var": running[1], "training": training}
    y = pynorm.jax.batch_norm(points @ embed, weight, bias, **state, activation="relu")
    if training:
        y, *running = y
    total = y
    for up, down, weight in parameters["blocks"]:
        y, total = pynorm.jax.add_rms_norm(jax.nn.relu(y @ up) @ down, total, weight)
    return y @ parameters["head"], running


@jax.jit
def train(parameters: Any, running: Any, points: jax.Array, labels: jax.Array) -> Any:
    def loss(parameters: Any) -> tuple[jax.Array, Any]:
        logits, updated = model(parameters, running, points, training=True)
        return -jnp.mean(
            jax.nn.log_softmax(logits), where=jax.nn.one_hot(labels, CLASSES) > 0
        ), updated

    (value, running), gradients = jax.value_and_grad(loss, has_aux=True)(parameters)
    return jax.tree.map(lambda p, g: p - 0.2 * g, parameters, gradients), running, value


def main() -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    by_sample, everywhere = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    start = initial_parameters(), [np.zeros(WIDTH), np.ones(WIDTH)]
    parameters, running = jax.device_put(start, everywhere)
    for step in range(1, STEPS + 1):
        batch = jax.device_put(spirals(64 * jax.device_count()), by_sample)
        parameters, running, loss = jax.block_until_ready(train(parameters, running, *batch))
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss:.3f}")

    points, labels = spirals(1000)
    logits, _ = jax.jit(model, static_argnums=3)(parameters, running, points, False)
    print(f"accuracy on new points: {np.mean(np.argmax(logits, 1) == labels):.1%}")


if __name__ == "__main__":
    main()
