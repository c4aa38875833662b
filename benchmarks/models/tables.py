"""The layers, blocks and models that are timed."""

from functools import partial

from torch import nn

from benchmarks.models import architectures, blocks, norm_heavy
from benchmarks.models.contest import Model

MODELS = [
    Model("qwen3", architectures.qwen3),
    Model("gpt2", architectures.gpt2),
    Model("dit", architectures.diffusion_transformer),
    Model("vae-decoder", architectures.vae_decoder),
    Model("resnet", architectures.resnet),
    Model("efficientnet", architectures.efficientnet),
]

_NORM_HEAVY = {
    "DynUNet": norm_heavy.dynunet,
    "SegResNet": norm_heavy.segresnet,
    "KL decoder": norm_heavy.kl_decoder,
    "Wan decoder": norm_heavy.wan_decoder,
    "ResNet-50": norm_heavy.resnet50,
}
NORM_HEAVY = [
    Model(f"{name}, channels {layout}", partial(build, channels_last=layout == "last"), precision)
    for precision in ("autocast", "float32")
    for layout in ("last", "first")
    for name, build in _NORM_HEAVY.items()
]

GPU_COMPILED = [
    Model("qwen3 of 2 layers", partial(architectures.qwen3, layers=(2, 2)), "bfloat16"),
    Model("dit", architectures.diffusion_transformer, "autocast"),
    Model("vae-decoder", architectures.vae_decoder, "bfloat16"),
    Model("efficientnet", architectures.efficientnet, "autocast"),
]
GPU_MODELS = [
    *GPU_COMPILED[1:],
    Model("group norm stack", architectures.group_norm_stack, "bfloat16"),
    Model("group norm stack", architectures.group_norm_stack, "autocast"),
    Model("qwen3", architectures.qwen3, "bfloat16"),
    Model("qwen3", architectures.qwen3, "autocast"),
    Model("resnet", architectures.resnet, "autocast"),
    Model("resnet on 16 images", partial(architectures.resnet, batch=16), "autocast"),
    Model("gpt2 on one token", partial(architectures.gpt2, layers=6, tokens=(1, 1))),
]


def _block(name: str, kind: type[nn.Module], *shape: int, dtype: str, last: bool = False) -> Model:
    name = f"{name} {'x'.join(map(str, shape))}" + ", channels last" * last
    return Model(name, partial(blocks.block, kind, shape, last), dtype, gradient_bound=1e-3)


BLOCKS = [
    _block("add, RMS", blocks.AddRMS, 4, 512, 1024, dtype="float32"),
    _block("add, RMS", blocks.AddRMS, 1, 2048, 4096, dtype="bfloat16"),
    _block("AdaLN", blocks.AdaLN, 8, 256, 1152, dtype="float32"),
    _block("AdaLN", blocks.AdaLN, 2, 4096, 1152, dtype="bfloat16"),
    _block("group, SiLU", blocks.GroupSiLU, 2, 320, 64, 64, dtype="float32"),
    _block("group, SiLU", blocks.GroupSiLU, 1, 128, 256, 256, dtype="bfloat16", last=True),
    _block("batch, add, ReLU", blocks.BatchAddReLU, 32, 512, 14, 14, dtype="float32"),
    _block("batch, add, ReLU", blocks.BatchAddReLU, 16, 256, 56, 56, dtype="bfloat16", last=True),
]

# With 256 values or fewer, the way to the kernel is all that is timed.
_SMALL = {
    "LayerNorm": (nn.LayerNorm(64), (4, 64)),
    "RMSNorm": (nn.RMSNorm(64), (4, 64)),
    "GroupNorm": (nn.GroupNorm(2, 8), (2, 8, 4, 4)),
    "InstanceNorm1d": (nn.InstanceNorm1d(8), (2, 8, 16)),
    "InstanceNorm2d, affine": (nn.InstanceNorm2d(8, affine=True), (2, 8, 4, 4)),
    "InstanceNorm3d, affine and tracking": (
        nn.InstanceNorm3d(8, affine=True, track_running_stats=True),
        (2, 8, 2, 2, 4),
    ),
    "BatchNorm1d": (nn.BatchNorm1d(8), (4, 8)),
    "BatchNorm2d": (nn.BatchNorm2d(8), (2, 8, 4, 4)),
    "BatchNorm3d": (nn.BatchNorm3d(8), (2, 8, 2, 2, 4)),
    "SyncBatchNorm": (nn.SyncBatchNorm(8), (2, 8, 4, 4)),
}
_SMALL_BLOCKS = {
    "LayerNorm": nn.GELU(),
    "RMSNorm": nn.SiLU(),
    "GroupNorm": nn.SiLU(),
    "InstanceNorm2d, affine": nn.LeakyReLU(inplace=True),
    "BatchNorm2d": nn.ReLU(inplace=True),
}
LAYERS = [
    Model(name + ", transposed" * turned, partial(blocks.layer, *row, turned), gradient_bound=1e-3)
    for name, row in _SMALL.items()
    for turned in (False, True)
] + [
    Model(
        f"{name} + {type(activation).__name__}",
        partial(blocks.layer, *_SMALL[name], False, then=(activation,)),
        gradient_bound=1e-3,
    )
    for name, activation in _SMALL_BLOCKS.items()
]
