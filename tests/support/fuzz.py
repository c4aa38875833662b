"""Makes many random calls, valid and invalid, and holds each against the oracle.

PYTHONPATH=tests python -m support.fuzz [CALLS] [SEED]
"""

import collections
import copy
import math
import random
import sys
from pathlib import Path

import numpy as np

import pynorm
from pynorm._verify import _accuracy
from support.backends import Backend
from support.cases import dtypes_of, run, verify
from support.random_cases import random_case

JUNK = [
    None,
    -1,
    0,
    7,
    2**40,
    -2.5,
    math.nan,
    math.inf,
    "text",
    (),
    (0, 0),
    [[1], [2, 3]],
    1j,
    object(),
]
JUNK += [np.zeros(0), np.ones((2, 2), "f2"), np.ones(3, "c8"), np.ones(1, "i1"), np.ma.ones(2)]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


def is_refused(rng, operator, arguments):
    """Spoils one argument, which may by chance stay valid. A refusal must write nothing."""
    out = np.full_like(arguments["x"], 7, dtypes_of(operator, arguments)["y"])
    others = [None] * (operator.startswith("quantized_") + ("residual" in arguments))
    spoilt = arguments | {rng.choice(sorted(arguments.keys() - {"x"})): rng.choice(JUNK)}
    watched = [out, *(value for value in arguments.values() if isinstance(value, np.ndarray))]
    before = [array.tobytes() for array in watched]
    try:
        getattr(pynorm, operator)(**spoilt, out=(out, *others) if others else out)
    except (ValueError, TypeError):
        assert [array.tobytes() for array in watched] == before
        return True
    return False


def is_ill_conditioned(backend, operator, arguments, dy, dtotal):
    """Whether only y misses, by being far smaller than x̂ * weight all over the array.

    The bias or skip has cancelled it, or an activation's tail shrunk it. It must still meet the
    bound of its terms.
    """
    if operator.startswith("quantized_"):
        return False
    results = run(backend, operator, arguments, dy, dtotal)
    found = _accuracy.judge(operator, arguments, dy, dtotal, results)
    if {name for name, (error, bound) in found.items() if not error <= bound} != {"y"}:
        return False

    def exact(**changes):
        copies = {name: copy.copy(value) for name, value in (arguments | changes).items()}
        y = getattr(pynorm.reference, operator)(**copies)
        return y[0] if "residual" in arguments else y

    stages = ("bias",) if "gate" in arguments else ("bias", "skip", "activation")
    plain = exact(**{name: None for name in stages if name in arguments})
    terms, y = float(np.abs(plain).max()), exact()
    return (
        np.abs(y).max() < terms / 4 and _accuracy.error(results["y"], y, terms) <= found["y"].bound
    )


def fuzz(calls, seed):
    rng, counts, memory = random.Random(seed), collections.Counter(), []
    backends = [Backend(isa) for isa in pynorm.info()["available_isas"]]
    for call in range(calls):
        case = random_case(rng, most_values=rng.choice([50] * 30 + [2000] * 30 + [100_000]))
        operator, arguments, dy, dtotal = case.build()
        pynorm.set_num_threads(rng.randint(1, 3))
        # Not drawn, or the cases would depend on how many instruction sets the machine has.
        with backends[call % len(backends)].active() as backend:
            try:
                verify(backend, operator, arguments, dy, dtotal)
                counts["right"] += 1
            except AssertionError:
                if not is_ill_conditioned(backend, operator, arguments, dy, dtotal):
                    print(f"wrong on {backend.name}: {case!r}", flush=True)
                    counts["wrong"] += 1
                else:
                    counts["ill-conditioned"] += 1
            counts["spoilt and refused"] += is_refused(rng, operator, arguments)
        if (call + 1) % max(calls // 10, 1) == 0:
            memory.append(round(resident_mib()))
    pynorm.set_num_threads(None)
    return counts, memory


if __name__ == "__main__":
    count, first_seed = (*map(int, sys.argv[1:]), *(100_000, 0)[len(sys.argv) - 1 :])
    outcomes, sizes = fuzz(count, first_seed)
    print(f"{dict(outcomes)}; MiB in use along the way: {sizes}")
    sys.exit(outcomes["wrong"] > 0)
