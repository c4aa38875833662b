"""Makes many random calls, valid and invalid, and holds each against the oracle.

python tests/fuzz.py [CALLS] [SEED]
"""

import math
import random
import sys
from pathlib import Path

import numpy as np
from backends import Backend
from cases import random_case, verify

import pynorm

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
    out = np.full_like(arguments["x"], 7)
    spoilt = arguments | {rng.choice(sorted(arguments.keys() - {"x"})): rng.choice(JUNK)}
    watched = [out, *(value for value in arguments.values() if isinstance(value, np.ndarray))]
    before = [array.tobytes() for array in watched]
    try:
        getattr(pynorm, operator)(**spoilt, out=(out, None) if "residual" in spoilt else out)
    except (ValueError, TypeError):
        assert [array.tobytes() for array in watched] == before
        return True
    return False


def fuzz(calls, seed):
    rng, refused, memory = random.Random(seed), 0, []
    backends = [Backend(isa) for isa in pynorm.info()["available_isas"]]
    for call in range(calls):
        case = random_case(rng, most_values=rng.choice([50] * 30 + [2000] * 30 + [100_000]))
        operator, arguments, dy, dtotal = case.build()
        pynorm.set_num_threads(rng.randint(1, 3))
        with rng.choice(backends).active() as backend:
            try:
                verify(backend, operator, arguments, dy, dtotal)
                refused += is_refused(rng, operator, arguments)
            except Exception:
                print(f"on {backend.name}: {case!r}")
                raise
        if (call + 1) % max(calls // 10, 1) == 0:
            memory.append(round(resident_mib()))
    pynorm.set_num_threads(None)
    return refused, memory


if __name__ == "__main__":
    count, first_seed = (*map(int, sys.argv[1:]), *(100_000, 0)[len(sys.argv) - 1 :])
    errors, sizes = fuzz(count, first_seed)
    print(
        f"{count} valid calls right; {errors} of as many spoilt ones refused; MiB in use: {sizes}"
    )
