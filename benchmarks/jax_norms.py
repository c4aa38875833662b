"""Times pynorm.jax beside JAX's own formulas, both under jit."""

import argparse
import functools
import re
from statistics import geometric_mean
from typing import Any

import checks
import contenders
import jax
import jax.numpy as jnp
import numpy as np
import report
import timing
import workloads
from contenders import Arrays, Modes
from workloads import Workload

import pynorm.jax

MODES = ("fwd", "step")


def ours(work: Workload, arrays: Arrays, dy: np.ndarray) -> Modes:
    """Returns all that JAX's contender does, so that neither has less to write."""
    function = functools.partial(getattr(pynorm.jax, work.operator), **work.options())

    @jax.jit
    def forward(arrays: dict[str, Any]) -> Any:
        return function(**arrays)

    @jax.jit
    def both(arrays: dict[str, Any], dy: Any) -> Any:
        results, pullback = jax.vjp(forward, arrays)
        return results, pullback((dy, arrays["residual"]) if work.has_residual else dy)[0]

    placed, incoming = jax.tree.map(jnp.asarray, (arrays, dy))

    def y_of(results: Any) -> Any:
        return results[0] if work.has_residual else results

    def step() -> Any:
        results, gradients = jax.block_until_ready(both(placed, incoming))
        return y_of(results), gradients["x"]

    modes = {"fwd": lambda: y_of(jax.block_until_ready(forward(placed)))}
    return modes if work.quantized else modes | {"step": step}


def measure(work: Workload, rounds: int) -> dict[str, dict[str, float]]:
    """Seconds, by mode and contender."""
    arrays, dy = work.arrays()
    entrants = {"jax": contenders.jax_jit(work, arrays, dy), "pynorm": ours(work, arrays, dy)}
    modes = list(entrants["pynorm"])
    checks.compare(work, entrants, contenders.ours(work, arrays, dy)["fwd"]())
    if any(list(each) != modes for each in entrants.values()):
        raise SystemExit(f"{work}: the results disagree")
    return {
        mode: timing.medians({name: each[mode] for name, each in entrants.items()}, rounds)
        for mode in modes
    }


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    def speedup(seconds: dict[str, float]) -> float:
        return seconds["jax"] / seconds["pynorm"]

    def cells(seconds: dict[str, float] | None) -> list[str]:
        return (
            [f"{seconds['pynorm'] * 1e6:.0f}", f"{speedup(seconds):.2f}"] if seconds else ["", ""]
        )

    lines = [
        [case, *(cell for mode in MODES for cell in cells(modes.get(mode)))]
        for case, modes in results.items()
    ]
    summary = ["Geometric mean (worst)"]
    for mode in MODES:
        ratios = [speedup(modes[mode]) for modes in results.values() if mode in modes]
        summary += ["", f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""]
    return report.markdown(["Case", "fwd µs", "Speed-up", "step µs", "Speed-up"], [*lines, summary])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--fused", action="store_true", help="run the fused forms in place of the suite")
    add("--filter", default="", metavar="REGEX", help="run the cases whose names match")
    add("--rounds", type=int, default=3, help="turns that each contender takes")
    arguments = parser.parse_args()
    timing.restart_with_memory_kept()
    suite = workloads.FUSED if arguments.fused else workloads.SUITE
    chosen = [work for work in suite if re.search(arguments.filter, str(work))]
    if not chosen:
        raise SystemExit(f"no case's name matches {arguments.filter!r}")
    device = jax.devices(arguments.device)[0]
    with jax.default_device(device):
        print(table({str(work): measure(work, arguments.rounds) for work in chosen}))
    machine = timing.machine()
    host = f"{machine['cpu']}, {machine['threads']} threads"
    print(f"\n{host if arguments.device == 'cpu' else device.device_kind}, JAX {jax.__version__}")


if __name__ == "__main__":
    main()
