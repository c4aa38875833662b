"""A norm with its neighbours and nothing else, and single layers."""

import copy

import torch
from torch import Tensor, nn

from benchmarks.models.architectures import LAST, Built, Size, adaptive_layer_norm


class AddRMS(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        super().__init__()
        self.norm, self.shapes = LlamaRMSNorm(shape[-1]), {"x": shape, "residual": shape}

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        total = residual + x
        return self.norm(total), total


class AdaLN(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape[-1], elementwise_affine=False)
        self.shapes = {"x": shape, "condition": (shape[0], 2 * shape[-1])}

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
        return (adaptive_layer_norm(self.norm, x, *condition.chunk(2, dim=1)),)


class GroupSiLU(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.shapes = nn.GroupNorm(32, shape[1]), {"x": shape}

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (nn.functional.silu(self.norm(x)),)


class BatchAddReLU(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.shapes = nn.BatchNorm2d(shape[1]), {"x": shape, "identity": shape}

    def forward(self, x: Tensor, identity: Tensor) -> tuple[Tensor, ...]:
        out = self.norm(x)
        out += identity
        return (out.relu_(),)


def block(kind: type[nn.Module], shape: tuple[int, ...], channels_last: bool, size: Size) -> Built:
    model = kind((2, 32, 8, 8)[: len(shape)] if size == "tiny" else shape)
    layout = LAST if channels_last else torch.contiguous_format
    inputs = {
        name: torch.randn(each).to(memory_format=layout) for name, each in model.shapes.items()
    }
    return model, {name: each.requires_grad_() for name, each in inputs.items()}


def layer(
    model: nn.Module,
    shape: tuple[int, ...],
    transposed: bool,
    size: Size,
    then: tuple[nn.Module, ...] = (),
) -> Built:
    x = torch.randn(shape)
    x = x.mT.contiguous().mT if transposed else x
    # In a container, since nn.RMSNorm has another name for its input than the rest.
    return copy.deepcopy(nn.Sequential(model, *then)).to(x.device), {"input": x.requires_grad_()}
