"""The functions that a norm's result may go through. After any other it is kept as usual.

Another may write to the tensor behind its version counter, as `.data`, `numpy()` and a collective
do, and the recipe would then make the wrong values.
"""

from collections.abc import Callable, Iterator
from types import GetSetDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _named(names: str) -> frozenset[Any]:
    """As a function mode is given them: for a tensor's property, that is its getter."""
    found = [getattr(home, name, None) for name in names.split() for home in (torch, F, Tensor)]
    getters = (each.__get__ for each in found if isinstance(each, GetSetDescriptorType))
    return frozenset([*filter(callable, found), *getters])


# These are called again. Each gives the same bits every time, and costs about as much as a copy.
REPEATED = _named("""
    relu relu_ leaky_relu leaky_relu_ prelu silu gelu mish elu elu_ selu selu_ celu celu_ softplus
    relu6 hardtanh hardtanh_ hardswish hardsigmoid sigmoid sigmoid_ tanh tanh_ mul mul_
    pad cat concat concatenate reshape flatten
""")
# These copy their first argument, or return it.
COPIES = _named("to type type_as float double half bfloat16 contiguous clone")
# These only read a tensor or view it, and what they write moves its version counter.
READERS = _named("""
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    linear matmul __matmul__ mm bmm addmm baddbmm einsum scaled_dot_product_attention
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    max_pool1d max_pool2d max_pool3d interpolate dropout dropout1d dropout2d dropout3d
    add add_ sub div neg abs exp square pow stack softmax mean sum std var norm min max amin amax
    isnan isinf isfinite eq ne lt le gt ge cpu tolist empty_like zeros_like ones_like
    view view_as unflatten permute transpose t swapaxes movedim moveaxis squeeze unsqueeze
    expand expand_as narrow select chunk split unbind __getitem__ detach T mT
""")
# These ask about a tensor, and never reach its values.
QUERIES = _named("""
    size dim ndimension numel __len__ stride storage_offset element_size is_contiguous
    is_floating_point is_complex is_inference register_hook retain_grad
    shape ndim dtype device layout is_cpu is_cuda is_meta is_nested is_quantized is_sparse
    is_leaf requires_grad grad_fn
""")
_CONSTANTS = (type(None), bool, int, float, str, torch.Size, torch.dtype)
_TENSOR = object()


def writes_in_place(function: Any, keywords: Any) -> bool:
    """Whether a known function changes its first argument."""
    name = function.__name__
    return bool(keywords.get("inplace")) or (name.endswith("_") and not name.startswith("_"))


def leaves(value: Any) -> Iterator[Any]:
    """Of a call's arguments, which may be lists."""
    if isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple(_mapped(function, each) for each in value)
    return function(value)


def repeated(function: Any, arguments: Any, keywords: Any) -> Callable[..., Tensor] | None:
    """The call as a function of its tensors; None if another argument could change meanwhile."""
    given = arguments, keywords
    if not all(isinstance(each, Tensor) or type(each) in _CONSTANTS for each in leaves(given)):
        return None
    template = _mapped(lambda each: _TENSOR if isinstance(each, Tensor) else each, given)

    def call(*tensors: Tensor) -> Tensor:
        rest = iter(tensors)
        arguments, keywords = _mapped(lambda e: next(rest) if e is _TENSOR else e, template)
        return function(*arguments, **keywords)

    return call


def copy_like(model: Tensor) -> Callable[[Tensor], Tensor]:
    shape, strides, dtype = model.shape, model.stride(), model.dtype
    return lambda x: x.new_empty_strided(shape, strides, dtype=dtype).copy_(x)
