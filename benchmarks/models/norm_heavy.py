"""Models that are heavy in norms, from their own libraries, with random weights.

Each has its real widths. "tiny" keeps those too, on an input that only tries out the benchmark.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.architectures import Built, Size, pick

_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _built(model: nn.Module, keyword: str, shape: tuple[int, ...], channels_last: bool) -> Built:
    x = torch.randn(shape)
    # Not `model.to`, which fails on a model that has convolutions in both 2D and 3D.
    weights = [e.weight for e in model.modules() if hasattr(e, "groups")] if channels_last else []
    for each in weights:
        each.data = each.data.to(memory_format=_LAST[each.dim()])
    return model, {keyword: x.to(memory_format=_LAST[x.dim()]) if channels_last else x}


def _monai_networks() -> Any:
    # PyTorch 2.16 lacks a decorator that MONAI 1.6 applies to another network, as it is imported.
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    return importlib.import_module("monai.networks.nets")


def dynunet(size: Size, channels_last: bool) -> Built:
    """MONAI's nnU-Net, with instance norm and leaky ReLU."""
    levels, side = pick(size, (3, 8), (5, 48), (6, 128))
    strides = [1] + [2] * (levels - 1)
    model = _monai_networks().DynUNet(3, 1, 3, [3] * levels, strides, strides[1:])
    return _built(model, "x", (2, 1, side, side, side), channels_last)


def segresnet(size: Size, channels_last: bool) -> Built:
    """As MONAI trains it on brain tumours, with group norm and ReLU."""
    side = pick(size, 8, 48, 128)
    model = _monai_networks().SegResNet(init_filters=16, in_channels=4, out_channels=3)
    return _built(model, "x", (2, 4, side, side, side), channels_last)


def kl_decoder(size: Size, channels_last: bool) -> Built:
    """That of Stable Diffusion's AutoencoderKL, with group norm and SiLU."""
    from diffusers.models.autoencoders.vae import Decoder

    side = pick(size, 2, 16, 64)
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return _built(model, "sample", (pick(size, 1, 1, 2), 4, side, side), channels_last)


class _WithoutCpuAutocast(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Tensor | None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.layer(*inputs)


class WanDecoder(nn.Module):
    """It decodes one latent frame after the other, and carries the last two of each layer."""

    def __init__(self) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        self.vae = AutoencoderKLWan()
        self.vae.encoder = self.vae.quant_conv = nn.Identity()
        # With AMX, PyTorch 2.16 hangs or corrupts memory in this convolution's bfloat16 gradient.
        self.vae.decoder.conv_out = _WithoutCpuAutocast(self.vae.decoder.conv_out)

    def forward(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents).sample


def wan_decoder(size: Size, channels_last: bool) -> Built:
    """That of Wan 2.1's video VAE, with RMS norm over the channels and SiLU."""
    shape = pick(size, (1, 2, 2), (2, 8, 8), (3, 32, 32))
    return _built(WanDecoder(), "latents", (1, 16, *shape), channels_last)


def resnet50(size: Size, channels_last: bool) -> Built:
    import transformers

    model = transformers.ResNetModel(transformers.ResNetConfig())
    shape = pick(size, (4, 3, 64, 64), (8, 3, 224, 224), (128, 3, 224, 224))
    return _built(model, "pixel_values", shape, channels_last)
