"""Normalizes arrays from real models, forward and backward, and prints the error and the speed."""

import timeit
from collections.abc import Callable

import numpy as np

import pynorm

rng = np.random.default_rng(0)


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=10))


def error(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.abs(result - exact).max() / np.abs(exact).max())


def show(title: str, name: str, shape: tuple[int, ...], axis: int, **options: object) -> bool:
    # A mean of 1000 under unit noise is where a one-pass variance falls apart.
    x = 1000 + rng.standard_normal(shape, np.float32)
    dy = rng.standard_normal(shape, np.float32)
    options["weight"] = rng.uniform(0.5, 1.5, shape[axis]).astype(np.float32)

    operator = getattr(pynorm, name)
    y, pullback = pynorm.vjp(operator, x, **options)
    dx = pullback(dy).dx

    exact_y, stats = getattr(pynorm.reference, name)(x, **options, return_stats=True)
    exact_dx = getattr(pynorm.reference, f"{name}_backward")(dy, x, stats, **options).dx
    errors = error(y, exact_y), error(dx, exact_dx)
    forward = milliseconds(lambda: operator(x, **options, out=y))
    backward = milliseconds(lambda: pullback(dy, out=(dx, None, None)))
    copy = milliseconds(lambda: np.copyto(y, x))
    print(
        f"{title:32}{shape!s:19}{errors[0]:8.0e}{errors[1]:9.0e}{forward:9.2f}{backward:9.2f}{copy:9.2f}"
    )
    return errors[0] <= 2e-6 and errors[1] <= 1e-5


info = pynorm.info()
print(f"pynorm {info['version']}, {info['isa']}, {info['threads']} threads, float32; times in ms\n")
print(f"{'':51} error y error dx  forward backward  np.copy")
right = [
    show("layer norm, GPT-2", "layer_norm", (4096, 768), -1),
    show("RMS norm, Llama", "rms_norm", (1024, 4096), -1),
    show(
        "group norm + SiLU, U-Net",
        "group_norm",
        (2, 64, 64, 320),
        -1,
        num_groups=32,
        channel_axis=-1,
        activation="silu",
    ),
    show("batch norm, ResNet", "batch_norm", (16, 64, 56, 56), 1, training=True),
]
if not all(right):
    raise SystemExit("\nA result is outside its error bound.")
print("\nAll results are within their error bounds.")
