"""Small models of real architectures, with random weights."""

import copy

import pytest
import torch
import transformers as hf

from pynorm.torch import convert, explain, revert

from .support import assert_near, cotangent, randomized

TEXT = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48}
VISION = {"hidden_sizes": [16, 32], "depths": [1, 1]}

MAMBA = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}

MODELS = {
    "gpt2": hf.GPT2Config(**TEXT, bos_token_id=0, eos_token_id=0),
    "llama": hf.LlamaConfig(**DECODER),
    "gemma": hf.GemmaConfig(**DECODER),
    "qwen3": hf.Qwen3Config(**DECODER),
    "t5": hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2),
    "resnet": hf.ResNetConfig(**VISION, embedding_size=8),
    "olmo": hf.OlmoConfig(**DECODER, eos_token_id=0),
    "olmo2": hf.Olmo2Config(**DECODER, eos_token_id=0),
    "cohere": hf.CohereConfig(**DECODER, use_qk_norm=True, eos_token_id=0),
    "mamba2": hf.Mamba2Config(**MAMBA, num_heads=4, head_dim=8, n_groups=2, chunk_size=4),
    "convnextv2": hf.ConvNextV2Config(**VISION, num_stages=2),
    "poolformer": hf.PoolFormerConfig(**VISION, num_encoder_blocks=2),
    "bit": hf.BitConfig(**VISION, embedding_size=8, num_groups=2),
}


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(4, 3, 32, 32)}
    names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
    return {name: torch.randint(1, 50, (2, 7)) for name in names}


def assert_all_calls_reach_the_kernels(model, inputs):
    verdicts = explain(model, **inputs)
    assert verdicts
    assert [each for each in verdicts if not 0 < each.calls == each.kernel_calls] == []


def step(model, inputs):
    """The output, all gradients as one vector, and the buffers."""
    torch.manual_seed(1)  # for dropout
    y = model(**inputs).last_hidden_state
    gradients = torch.autograd.grad(y, list(model.parameters()), cotangent(y), allow_unused=True)
    flat = torch.cat([each.flatten() for each in gradients if each is not None])
    return [y, flat, *(each.clone() for each in model.buffers())]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_the_same_after_convert(name, training):
    theirs = randomized(hf.AutoModel.from_config(MODELS[name])).train(training)
    model, inputs = convert(copy.deepcopy(theirs)), inputs_for(theirs)
    assert_all_calls_reach_the_kernels(model, inputs)
    assert_near(step(model, inputs), step(theirs, inputs), 5e-5)
    assert [type(m) for m in revert(model).modules()] == [type(m) for m in theirs.modules()]


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet", "bit"])
def test_state_dicts_load_both_ways(name):
    def fresh():
        return randomized(hf.AutoModel.from_config(MODELS[name])).eval()

    first, converted, last = fresh(), convert(fresh()), fresh()
    converted.load_state_dict(first.state_dict())
    last.load_state_dict(converted.state_dict())
    inputs = inputs_for(first)
    exact, *found = (model(**inputs).last_hidden_state for model in (first, converted, last))
    assert_near(found[:1], [exact], 1e-5)
    assert torch.equal(found[1], exact)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma", "t5", "resnet", "olmo2", "mamba2"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_sixteen_bits_give_the_same_dtype_and_close_values(name, autocast):
    theirs = randomized(hf.AutoModel.from_config(MODELS[name])).eval()
    theirs = theirs if autocast else theirs.bfloat16()
    model, inputs = convert(copy.deepcopy(theirs)), inputs_for(theirs)
    inputs = {k: v.to(theirs.dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    with torch.autocast("cpu", enabled=autocast):
        found, exact = (each(**inputs).last_hidden_state for each in (model, theirs))
        assert_all_calls_reach_the_kernels(model, inputs)
    assert found.dtype == exact.dtype
    assert_near([found], [exact], 4e-2)
