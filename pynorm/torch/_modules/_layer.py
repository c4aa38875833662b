"""What all our layers share."""

from typing import Any, TypeAlias

import torch
from torch import nn

from pynorm._binding._results import Activation
from pynorm.torch._routes._checks import check_options, optional_dtype

Then: TypeAlias = tuple[Activation, float]  # an activation after a layer, and its negative slope


class Layer(nn.Module):
    """A layer with options that PyTorch's lacks."""

    _options: tuple[str, ...] = ()
    output_dtype: torch.dtype | None = None  # the functions' `dtype`; a layer's is its parameters'
    weight_offset: float = 0.0
    _namesake: Any = nn.Module  # in torch.nn
    _stock: Any = (nn.Module.forward,)  # its forward as PyTorch wrote it

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Some tools replace a forward on PyTorch's class. A layer without options follows them."""
        super().__init_subclass__(**keywords)
        theirs: Any = getattr(nn, cls.__name__, None)
        if theirs in cls.__bases__ and cls.__module__.startswith("pynorm."):
            cls._namesake, forward = theirs, theirs.forward
            home = getattr(forward, "__globals__", {}).get("__name__", "")
            cls._stock = (forward if home.startswith("torch.nn.") else None,)

    def _set_options(self, *values: Any) -> None:
        """In the order of `_options`, once PyTorch's constructor has run."""
        for name, value in zip(self._options, values, strict=True):
            setattr(self, name, optional_dtype(name, value) if name.endswith("dtype") else value)
        if self.weight_offset:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.weight_offset and self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.weight_offset)  # type: ignore[arg-type]

    def _options_in_use(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._options}
        return {name: value for name, value in values.items() if value != getattr(type(self), name)}

    def _is_plain(self, *other_inputs: Any) -> bool:
        return all(each is None for each in other_inputs) and not self._options_in_use()

    def extra_repr(self) -> str:
        ours = (f", {name}={value!r}" for name, value in self._options_in_use().items())
        return super().extra_repr() + "".join(ours)


class ActivatedLayer(Layer):
    """A layer that may end in an activation: its own, or a container's, which is `_then`."""

    activation: Activation = None
    negative_slope: float = 0.01
    _own_forward: Any = (None,)  # as we wrote it

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "forward" in vars(cls) and cls.__module__.startswith("pynorm."):
            cls._own_forward = (cls.forward,)

    def _pynorm_activated(self, x: torch.Tensor, then: Then) -> torch.Tensor | None:
        """The result with that activation; None, and nothing done, if it cannot be one call."""
        if type(self).forward is not self._own_forward[0] or self.activation is not None:
            return None
        if self._namesake.forward is not self._stock[0]:
            return None
        return self.forward(x, _then=then)

    def _set_options(self, *values: Any) -> None:
        check_options(*values[:2])
        super()._set_options(*values)
