"""A call on one device's arrays: XLA's custom call into native/xla."""

import functools

import jax
import numpy as np

from pynorm import _core
from pynorm._binding._device import cuda_backend
from pynorm.jax._call import Arrays, Call

_TARGETS = {False: "pynorm_forward", True: "pynorm_backward"}


@functools.cache
def register(platform: str) -> None:
    """For "cpu", or for "CUDA", which loads the driver."""
    backend = cuda_backend() if platform == "CUDA" else 0
    for backward, target in _TARGETS.items():
        jax.ffi.register_ffi_target(target, _core.xla_handler(backward, backend), platform)


def attributes(call: Call, inputs: Arrays) -> dict[str, np.typing.NDArray[np.int64]]:
    """See native/xla/handlers.h."""
    rows = [call.rows[name].number for name in (*inputs, *call.results)]
    values = {"options": call.options, "rows": rows, "repeats": [call.repeats]}
    return {name: np.array(words, np.int64) for name, words in values.items()}


def call_handler(call: Call, inputs: Arrays) -> dict[str, jax.Array]:
    updated = {
        place: call.results.index(name) for place, name in enumerate(inputs) if name in call.results
    }
    handler = jax.ffi.ffi_call(
        _TARGETS[call.backward], [*call.describe(inputs).values()], input_output_aliases=updated
    )
    results = handler(*inputs.values(), **attributes(call, inputs))
    return dict(zip(call.results, results, strict=True))
