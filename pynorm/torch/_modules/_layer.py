"""What all our layers share."""

from typing import Any

import torch
from torch import nn

from pynorm._binding._results import Activation
from pynorm.torch._checks import check_activation, optional_dtype


class Layer(nn.Module):
    """A layer with options that PyTorch's lacks."""

    _options: tuple[str, ...] = ()
    output_dtype: torch.dtype | None = None  # the functions' `dtype`; a layer's is its parameters'
    weight_offset: float = 0.0

    def _set_options(self, **options: Any) -> None:
        """Once PyTorch's constructor has run."""
        for name, value in options.items():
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

    def _affine(self) -> tuple[Any, Any]:
        """weight and bias. As attributes, they would take a fifth of a small call to find."""
        found = self._parameters
        if "weight" in found and "bias" in found:
            return found["weight"], found["bias"]
        return self.weight, self.bias

    def extra_repr(self) -> str:
        ours = (f", {name}={value!r}" for name, value in self._options_in_use().items())
        return super().extra_repr() + "".join(ours)


class ActivatedLayer(Layer):
    """A layer that may end in an activation."""

    activation: Activation = None
    negative_slope: float = 0.01

    def _set_options(self, **options: Any) -> None:
        check_activation(options["activation"], options["negative_slope"])
        super()._set_options(**options)
