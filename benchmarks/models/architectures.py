"""The models that the benchmarks time, with random weights.

A model has its usual widths. For a CPU it has few layers and a small batch, so that it compiles and
runs in seconds; "tiny" only tries out the benchmark.
"""

import itertools
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Size = Literal["tiny", "cpu", "gpu"]
Built = tuple[nn.Module, dict[str, Tensor]]  # a model, and its inputs by keyword
LAST = torch.channels_last
T = TypeVar("T")


def pick(size: Size, tiny: T, cpu: T, gpu: T) -> T:
    return {"tiny": tiny, "cpu": cpu, "gpu": gpu}[size]


def qwen3(size: Size, layers: tuple[int, int] = (1, 8)) -> Built:
    """Of Qwen3-0.6B, so many layers on a CPU and on a GPU."""
    import transformers

    width = pick(size, 64, 1024, 1024)
    config = transformers.Qwen3Config(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers[size == "gpu"],
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
        use_cache=False,
    )
    tokens = torch.randint(8192, pick(size, (1, 8), (4, 256), (4, 2048)))
    return transformers.Qwen3Model(config), {"input_ids": tokens}


def gpt2(size: Size, layers: int = 2, tokens: tuple[int, int] = (4, 256)) -> Built:
    import transformers

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(n_layer=layers, n_embd=pick(size, 24, 768, 768), **no_dropout)
    return transformers.GPT2Model(config), {
        "input_ids": torch.randint(1000, pick(size, (1, 8), tokens, tokens))
    }


def _on_images(model: nn.Module, size: Size, batch: int) -> Built:
    x = torch.randn(pick(size, (4, 3, 64, 64), (8, 3, 224, 224), (batch, 3, 224, 224)))
    return model.to(memory_format=LAST), {"pixel_values": x.to(memory_format=LAST)}


def resnet(size: Size, batch: int = 128) -> Built:
    """ResNet-50, or one bottleneck of each of its stages."""
    import transformers

    config = transformers.ResNetConfig(depths=[3, 4, 6, 3] if size == "gpu" else [1, 1, 1, 1])
    return _on_images(transformers.ResNetModel(config), size, batch)


def efficientnet(size: Size) -> Built:
    """EfficientNet-B0, with one block in each stage."""
    import transformers

    config = transformers.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        num_block_repeats=[1] * 7,
        hidden_dim=1280,
        drop_connect_rate=0.0,
    )
    model = transformers.EfficientNetModel(config)
    model.pooler = nn.AdaptiveAvgPool2d(1)  # the same; Inductor takes seconds on a window of 1280
    for layer in model.modules():  # transformers draws weights that let the signal die
        if isinstance(layer, (nn.Conv2d, nn.BatchNorm2d)):
            layer.reset_parameters()
    return _on_images(model, size, 128)


def adaptive_layer_norm(norm: nn.Module, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return norm(x) * (1 + scale[:, None]) + shift[:, None]


class DiffusionBlock(nn.Module):
    """A block of DiT: attention and an MLP, each after a norm that the condition modulates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, 1e-6, False) for _ in range(2))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def attention(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.projection(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        terms = self.modulation(condition).chunk(6, dim=1)
        for norm, branch, (shift, scale, gate) in zip(
            self.norms, (self.attention, self.mlp), (terms[:3], terms[3:]), strict=True
        ):
            x = x + gate[:, None] * branch(adaptive_layer_norm(norm, x, shift, scale))
        return x


class DiffusionTransformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(16, width)
        self.blocks = nn.ModuleList(DiffusionBlock(width) for _ in range(depth))

    def forward(self, patches: Tensor, condition: Tensor) -> Tensor:
        x = self.embedding(patches)
        for block in self.blocks:
            x = block(x, condition)
        return x


def diffusion_transformer(size: Size) -> Built:
    """Two blocks of DiT-S, or on a GPU of DiT-XL."""
    width, batch, tokens = pick(size, (64, 2, 8), (384, 16, 256), (1152, 16, 1024))
    inputs = {"patches": torch.randn(batch, tokens, 16), "condition": torch.randn(batch, width)}
    return DiffusionTransformer(width, depth=2), inputs


def _norm_and_convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(32, before, 1e-6), nn.SiLU(), nn.Conv2d(before, after, 3, 1, 1)
    )


class DecoderBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*map(_norm_and_convolution, (before, after), (after, after)))
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def group_norm_stack(size: Size) -> Built:
    model = nn.Sequential(*(_norm_and_convolution(128, 128) for _ in range(6)))
    x = torch.randn(pick(size, (1, 128, 8, 8), (1, 128, 64, 64), (8, 128, 256, 256)))
    # Without that gradient, PyTorch 2.13's group norm crashes on a CPU with channels last.
    return model.to(memory_format=LAST), {"input": x.to(memory_format=LAST).requires_grad_()}


def vae_decoder(size: Size) -> Built:
    """The last two levels of Stable Diffusion's decoder, with one block in each."""
    widths = pick(size, (32, 32, 32), (256, 256, 128), (512, 256, 128))
    first, second = itertools.starmap(DecoderBlock, itertools.pairwise(widths))
    model = nn.Sequential(
        nn.Conv2d(4, widths[0], 3, 1, 1),
        first,
        nn.Upsample(scale_factor=2.0),
        second,
        _norm_and_convolution(widths[-1], 3),
    )
    latents = torch.randn(pick(size, (1, 4, 4, 4), (1, 4, 48, 48), (4, 4, 256, 256)))
    return model.to(memory_format=LAST), {"input": latents.to(memory_format=LAST)}
