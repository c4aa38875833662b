"""Keeps a recipe in place of a saved tensor that follows from a norm's input."""

import contextlib
from collections.abc import Iterator

import torch

from pynorm.torch import _private
from pynorm.torch._recompute._recorder import Recorder


@contextlib.contextmanager
def recompute() -> Iterator[None]:
    """A context for a forward pass, in which the results of our norms are not kept for backward.

    The backward pass makes them again from each norm's input, with the same bits. That covers
    what follows from them by a view, a cast, an activation, padding or concatenation.

    >>> import torch, pynorm.torch
    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    >>> model = pynorm.torch.convert(model)
    >>> with pynorm.torch.recompute():
    ...     loss = model(torch.randn(4, 8)).sum()
    >>> loss.backward()
    """
    outer = None if torch.compiler.is_dynamo_compiling() else _private.saved_tensor_hooks(True)
    is_idle = torch.compiler.is_dynamo_compiling() or outer == _private.UNKNOWN_HOOKS
    if is_idle or (outer is not None and type(outer[0]) is Recorder):
        yield
        return
    recorder = Recorder(outer)
    try:
        with torch.autograd.graph.saved_tensors_hooks(recorder, recorder.unpack), recorder:
            yield
    finally:
        recorder.forget()
