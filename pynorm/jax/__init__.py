"""pynorm's operators on JAX arrays, under jit, grad, vmap and shard_map."""

try:
    import jax as _jax
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    raise ModuleNotFoundError(
        "pynorm.jax needs JAX 0.10 or later: pip install jax", name="jax"
    ) from None

if _jax.__version_info__ < (0, 10):
    raise ImportError(f"pynorm.jax needs JAX 0.10 or later, found {_jax.__version__}")

from pynorm.jax import _vmap  # noqa: F401  (registers its rule)
from pynorm.jax._functions import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    gated_rms_norm,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    quantized_layer_norm,
    quantized_rms_norm,
    rms_norm,
    sync_batch_norm,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "quantized_layer_norm",
    "quantized_rms_norm",
    "rms_norm",
    "sync_batch_norm",
]
