"""What the CPU benchmark makes sure of before it times anything."""

from typing import Any

import numpy as np
from contenders import Arrays, Modes
from tqdm import tqdm
from workloads import Workload

import pynorm
from pynorm._verify import _accuracy

WRONG = 0.1  # a contender this far from y or dx is not computing the operator, so it is not timed
SAMPLE = 2**18  # values of y and dx, at random places, by which the contenders are compared


def require_bounds(work: Workload, arrays: Arrays, dy: np.ndarray) -> np.ndarray:
    """Stops the run unless all our results are within their bounds. Returns the formula's y."""
    arguments = arrays | work.options()
    call = (work.operator, arguments, dy, arrays.get("residual"))
    for name, found in _accuracy.judge(*call, _accuracy.run(*call)).items():
        if not found.error <= found.bound:
            raise SystemExit(f"{work}: {name} has {found}")
    exact = getattr(pynorm.reference, work.operator)(**arguments)
    return exact[0] if work.has_residual else exact


def _sample(work: Workload, result: Any, places: tuple[np.ndarray, ...]) -> np.ndarray:
    """Those values of any contender's full-size result, as float64."""
    if isinstance(result, tuple):
        q, scale = result
        return _sample(work, q, places) * _sample(work, scale, (*places[:-1], 0))
    if hasattr(result, "detach"):
        result = result.movedim(1, work.axis) if work.per_channel else result
        return result.detach()[places].double().numpy()
    return np.asarray(result)[places].astype(np.float64)


def compare(work: Workload, entrants: dict[str, Modes], exact: np.ndarray) -> dict[str, float]:
    """The error of each contender's y. A mode with a wrong y or dx is taken out."""
    rng = np.random.default_rng(0)
    places = tuple(rng.integers(length, size=SAMPLE) for length in work.shape)
    y, errors = _sample(work, exact, places), {}
    for name, modes in entrants.items():
        if "fwd" in modes:
            errors[name] = np.abs(_sample(work, modes["fwd"](), places) - y).max() / np.abs(y).max()
            if not errors[name] < WRONG:
                tqdm.write(f"{work}: {name} is not timed, since its y is wrong")
                modes.clear()

    dx = {
        name: _sample(work, modes["step"]()[1], places)
        for name, modes in entrants.items()
        if "step" in modes
    }
    for name in dx:
        # Not the largest difference, since a ReLU's gradient may go either way near zero.
        if not np.linalg.norm(dx[name] - dx["pynorm"]) < WRONG * np.linalg.norm(dx["pynorm"]):
            tqdm.write(f"{work}: {name} is not timed for a step, since its dx is wrong")
            del entrants[name]["step"]
    return errors
