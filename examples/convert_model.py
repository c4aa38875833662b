"""Converts a pretrained model with one line, and shows what that does to its results and time.

    python examples/convert_model.py [MODEL]

MODEL is a name on the Hugging Face hub, or a folder: microsoft/resnet-50 unless given. Try
HuggingFaceTB/SmolLM2-135M-Instruct or google-t5/t5-small. Needs PyTorch and transformers.
"""

import argparse
import collections
import copy
import statistics
import time

import torch
import transformers

import pynorm.torch


def random_inputs(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(4, 3, 224, 224)}
    tokens = torch.randint(model.config.vocab_size, (1, 128))
    if model.config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens}


def milliseconds(
    model: torch.nn.Module, norm_layers: list[str], inputs: dict[str, torch.Tensor]
) -> tuple[float, float]:
    """The time of one forward pass inside these layers, and in all."""
    stamps: list[float] = []

    def stamp(*_: object) -> None:
        stamps.append(1e3 * time.perf_counter())

    layers = [model, *map(model.get_submodule, norm_layers)]
    hooks = [layer.register_forward_pre_hook(stamp) for layer in layers]
    hooks += [layer.register_forward_hook(stamp) for layer in layers]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    start, *inner, end = stamps
    return sum(inner[1::2]) - sum(inner[::2]), end - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50")
    transformers.logging.set_verbosity_error()
    before = transformers.AutoModel.from_pretrained(parser.parse_args().model, dtype=torch.float32)

    after = pynorm.torch.convert(copy.deepcopy(before))

    inputs = random_inputs(before)
    layers = pynorm.torch.explain(after, **inputs)
    for (kind, converted, reason), count in collections.Counter(v[1:] for v in layers).items():
        print(f"{count} × {kind}: {'converted' if converted else 'left'}, {reason}")

    old, new = (model(**inputs).last_hidden_state for model in (before, after))
    print(
        f"largest difference: {(new - old).abs().max() / old.abs().max():.1e} of the largest output"
    )

    names = [layer.name for layer in layers if layer.converted]
    turns = [[milliseconds(model, names, inputs) for model in (before, after)] for _ in range(15)]
    for label, times in zip(("before", "after"), zip(*turns, strict=True), strict=True):
        in_norms, in_all = map(statistics.median, zip(*times, strict=True))
        print(f"{label:>6}: {in_norms:6.2f} ms in norm layers, {in_all:7.1f} ms in all")


if __name__ == "__main__":
    main()
