"""Small versions of architectures from transformers, diffusers and timm, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import timm
import torch
import transformers
from torch import nn

Built = tuple[nn.Module, dict[str, Any]]  # a model, and its inputs

TEXT = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}
ENCODER = TEXT | {"intermediate_size": 48}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
DECODER = ENCODER | TOKENS | {"num_key_value_heads": 2, "head_dim": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
DETR = {"d_model": 32, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape)


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(3, 64, shape)


def from_transformers(name: str, **options: Any) -> Built:
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options))
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": noise(4, 3, 64, 64)}
    if model.main_input_name == "input_values":
        return model, {"input_values": noise(2, 800)}
    names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
    return model, {name: tokens(2, 8) for name in names}


def detector(name: str, backbone: str, stages: list[int], **options: Any) -> Built:
    config = transformers.AutoConfig.for_model(backbone, **RESNET, out_indices=stages)
    return from_transformers(name, backbone_config=config, encoder_layers=1, **DETR, **options)


def from_diffusers(name: str, inputs: dict[str, Any], **options: Any) -> Built:
    """An input is a value, or the shape of a random one."""
    made = {key: noise(*each) if isinstance(each, tuple) else each for key, each in inputs.items()}
    return getattr(diffusers, name)(**options), made


def from_timm(name: str, **options: Any) -> Built:
    return timm.create_model(name, num_classes=8, **options), {"x": noise(4, 3, 64, 64)}


MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
LINEAR_HEADS = {f"linear_{each}": 8 for each in ("key_head_dim", "value_head_dim")}
# fmt: off
TRANSFORMERS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo", "olmo2", "nemotron",
         "granite", "glm4"],
        DECODER,
    ),
    "bert": ENCODER,
    "squeezebert": ENCODER | {"embedding_size": 32},
    "gpt2": TEXT | TOKENS,
    "cohere": DECODER | {"use_qk_norm": True},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2},
    "mamba2": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8,
               "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4, **TOKENS},
    "falcon_h1": DECODER | MAMBA | {"mamba_d_ssm": 64, "mamba_n_groups": 2, "mamba_rms_norm": True},
    "qwen3_next": DECODER | LINEAR_HEADS | {
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
        "linear_num_value_heads": 2, "mlp_only_layers": [0, 1], "head_dim": 16},
    "wav2vec2": ENCODER | {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 8],
                           "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    "vit": ENCODER | {"image_size": 64},
    "resnet": RESNET,
    "bit": STAGES | {"embedding_size": 8, "num_groups": 2},
    "convnext": STAGES | {"num_stages": 2},
    "convnextv2": STAGES | {"num_stages": 2},
    "poolformer": STAGES | {"num_encoder_blocks": 2},
    "swin": {"image_size": 64, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2],
             "window_size": 4},
}

STEP, TEXT_STATES = torch.tensor([3, 7]), (2, 5, 16)
BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
DIFFUSERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "UNet2DConditionModel": (
        {"sample": (2, 4, 16, 16), "timestep": STEP, "encoder_hidden_states": TEXT_STATES},
        BLOCKS | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
                  "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 16},
    ),
    "AutoencoderKL": (
        {"sample": (2, 3, 16, 16)},
        BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2,
                  "up_block_types": ("UpDecoderBlock2D",) * 2},
    ),
    "AutoencoderKLWan": (
        {"sample": (1, 3, 5, 16, 16)},
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1},
    ),
    "AutoencoderDC": (
        {"sample": (2, 3, 16, 16)},
        {"latent_channels": 4, "attention_head_dim": 4,
         **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in [
             ("block_types", ("ResBlock", "EfficientViTBlock")), ("block_out_channels", (8, 16)),
             ("layers_per_block", (1, 1)), ("qkv_multiscales", ((), (3,)))]}},
    ),
    "DiTTransformer2DModel": (
        {"hidden_states": (2, 4, 8, 8), "timestep": STEP, "class_labels": STEP},
        HEADS | {"sample_size": 8},
    ),
    "SD3Transformer2DModel": (
        {"hidden_states": (2, 16, 8, 8), "timestep": STEP, "encoder_hidden_states": TEXT_STATES,
         "pooled_projections": (2, 16)},
        HEADS | {"sample_size": 8, "joint_attention_dim": 16, "caption_projection_dim": 32,
                 "pooled_projection_dim": 16, "qk_norm": "rms_norm"},
    ),
    "FluxTransformer2DModel": (
        {"hidden_states": (2, 6, 4), "timestep": STEP / 10, "encoder_hidden_states": TEXT_STATES,
         "pooled_projections": (2, 16), "img_ids": (6, 3), "txt_ids": (5, 3)},
        HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 16,
                 "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 8)},
    ),
    "WanTransformer3DModel": (
        {"hidden_states": (2, 16, 2, 4, 4), "timestep": STEP, "encoder_hidden_states": TEXT_STATES},
        HEADS | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32},
    ),
    "SanaTransformer2DModel": (
        {"hidden_states": (2, 32, 4, 4), "timestep": STEP, "encoder_hidden_states": TEXT_STATES},
        HEADS | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "sample_size": 4,
                 "cross_attention_dim": 32, "caption_channels": 16},
    ),
}

SHALLOW = {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)}
TIMM: dict[str, dict[str, Any]] = {
    "resnet10t": {},
    "resnetv2_50": {"layers": (1, 1, 1, 1), "channels": (32, 32, 64, 64)},
    "resnetv2_50d_gn": {"layers": (1, 1, 1, 1), "channels": (128, 128, 128, 128)},
    "efficientnet_b0": {},
    "mobilenetv3_small_050": {},
    "densenet121": {"growth_rate": 8, "block_config": (2, 2, 2, 2)},
    "regnetx_002": {},
    "convnext_atto": SHALLOW,
    "convnextv2_atto": SHALLOW,
    "convnext_zepto_rms": SHALLOW,
    "poolformer_s12": {},
    "mobilevit_xxs": {},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2, "embed_dim": 48},
}
# fmt: on

MODELS: dict[str, Callable[[], Built]] = {
    **{f"transformers/{n}": partial(from_transformers, n, **o) for n, o in TRANSFORMERS.items()},
    "transformers/detr": partial(detector, "detr", "resnet", [4]),
    "transformers/rt_detr": partial(
        detector,
        "rt_detr",
        "rt_detr_resnet",
        [2, 3, 4],
        encoder_in_channels=[16, 32, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32, 32, 32],
        num_queries=84,  # every position, so that rounding cannot change which are chosen
    ),
    **{f"diffusers/{n}": partial(from_diffusers, n, i, **o) for n, (i, o) in DIFFUSERS.items()},
    **{f"timm/{name}": partial(from_timm, name, **options) for name, options in TIMM.items()},
}
