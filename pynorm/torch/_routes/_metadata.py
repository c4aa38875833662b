"""The route of MONAI's MetaTensor, which its data loaders give: that of the tensor beneath it.

Any other subclass may give a norm another meaning, and is left to PyTorch.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor


def _carrier() -> Any:
    return getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)


def is_carrier(value: object) -> bool:
    return type(value) is _carrier()


def bare(value: Any) -> Any:
    return value.as_subclass(Tensor) if is_carrier(value) else value


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its results get their class and metadata as those of PyTorch's functions do."""
    return _carrier().__torch_function__(function, (_carrier(),), arguments)
