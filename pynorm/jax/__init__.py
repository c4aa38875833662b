"""pynorm's operators on JAX arrays, under jit, vmap, shard_map and any derivative."""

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

from pynorm.jax import _derivatives, _handlers, _vmap  # noqa: F401  (they register their rules)
from pynorm.jax._channel_norms import batch_norm, group_norm, instance_norm, sync_batch_norm
from pynorm.jax._feature_norms import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
)
from pynorm.jax._quantized_norms import quantized_layer_norm, quantized_rms_norm

# An exported program is never lowered again. CUDA's handler waits, since it starts the driver.
_handlers.register("cpu")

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
