"""Says what has become of each norm layer, and where its calls go."""

from typing import Any, NamedTuple

from torch import nn

from pynorm.torch._convert._calls import Tally, tally_calls
from pynorm.torch._convert._conversion import check_model, is_innermost_norm, verdict_on
from pynorm.torch._convert._look_alikes import LookAlike
from pynorm.torch._modules._layer import Layer


class _Fields(NamedTuple):
    name: str
    type: str
    converted: bool
    reason: str


class _Verdict(_Fields):
    """The counts are no fields, so that it still unpacks into four."""

    calls: int | None = None
    kernel_calls: int | None = None


class _Verdicts(list[_Verdict]):
    def __repr__(self) -> str:
        return "\n".join(
            f"{name or '(root)'} [{kind}]: {'converted' if converted else 'left'}, {reason}"
            for name, kind, converted, reason in self
        )


def explain(model: nn.Module, *example_inputs: Any, **example_keywords: Any) -> list[_Verdict]:
    """Each norm-like layer as a named tuple (name, type, converted, reason). Changes nothing.

    Given inputs, it calls the model with them. The tuples then also have `calls` and
    `kernel_calls`, and a layer that was called counts as converted only if it reached the
    kernels. The list prints as a line per layer.

    >>> import torch, pynorm.torch
    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.LocalResponseNorm(2))
    >>> pynorm.torch.explain(pynorm.torch.convert(model), torch.ones(2, 3, 4))
    0 [LayerNorm]: converted, its 1 call ran on the kernels: it is a pynorm.torch layer
    1 [LocalResponseNorm]: left, its 1 call went to PyTorch: its forward calls local_response_norm,
    which is no part of pynorm's operators
    """
    check_model(model)
    layers, verdicts = [], _Verdicts()
    for name, layer in model.named_modules():
        if reason := _reason(layer):
            is_converted = isinstance(layer, (Layer, LookAlike))
            verdicts.append(_Verdict(name, type(layer).__name__, is_converted, reason))
            layers.append(layer)
    if not example_inputs and not example_keywords:
        return verdicts
    tallies = tally_calls(model, layers, example_inputs, example_keywords)
    return _Verdicts(map(_with_calls, verdicts, tallies))


def _reason(layer: nn.Module) -> str | None:
    """None for a layer that is not like a norm."""
    if isinstance(layer, Layer):
        return "it is a pynorm.torch layer"
    if isinstance(layer, LookAlike):
        kind = layer._pynorm_kind
        found = (kind.survey(layer, mode) for mode in (layer.training, not layer.training))
        calls = next((e.text for e in found if e.program), "an operator, but has changed since")
        source = "it is registered as" if kind.promise else "its forward is"
        return f"{source} {calls}" + (", synchronized" if layer._pynorm_synchronizes else "")
    verdict = verdict_on(layer)
    if not isinstance(verdict, str):
        return "it is convertible, but was excluded or has not been through convert()"
    return verdict if is_innermost_norm(layer) else None


def _with_calls(verdict: _Verdict, tally: Tally) -> _Verdict:
    name, kind, converted, reason = verdict
    calls, ours = tally.total(), tally[None]
    all_of_them = f"its {calls} call{'s' * (calls != 1)}"
    if not calls:
        reason = f"it was not called; {reason}"
    elif not converted:
        where = "ran on the kernels even so" if ours else "went to PyTorch"
        reason = f"{all_of_them} {where}: {reason}"
    elif ours == calls:
        reason = f"{all_of_them} ran on the kernels: {reason}"
    elif len(tally) == 1:
        converted, reason = False, f"{all_of_them} went to PyTorch: {next(iter(tally))}"
    else:
        parts = [f"{ours} of {all_of_them} ran on the kernels"]
        parts += [f"{count} went to PyTorch: {why}" for why, count in tally.items() if why]
        converted, reason = ours > 0, "; ".join(parts)
    found = _Verdict(name, kind, converted, reason)
    found.calls, found.kernel_calls = calls, ours
    return found
