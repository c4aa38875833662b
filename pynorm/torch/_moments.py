"""The statistics of tensors that come in pieces."""

from typing import Any

from torch import Tensor

from pynorm._ops._moments import Moments
from pynorm.torch import _private
from pynorm.torch._functional._channel_norms import batch_norm, group_norm, instance_norm
from pynorm.torch._functional._feature_norms import layer_norm, normalize, rms_norm
from pynorm.torch._functional._general import MEASURE
from pynorm.torch._modules._layer import ActivatedLayer

_FUNCTIONS = (layer_norm, rms_norm, normalize, group_norm, instance_norm, batch_norm)


def moments(operator: Any, input: Tensor, /, *args: Any, **kwargs: Any) -> Moments:
    """`pynorm.moments` for one of our layers or plain functions, with that one's arguments.

    It measures this input alone, in any mode: no running statistics are read or moved, and no
    ranks meet. The results have no gradient.

    >>> import torch, pynorm.torch
    >>> layer, pieces = pynorm.torch.GroupNorm(1, 1, eps=4), torch.tensor([1.0, 3, 5, 7]).split(2)
    >>> total = sum(pynorm.torch.moments(layer, piece[None, None]) for piece in pieces)
    >>> layer(pieces[0][None, None], stats=total.stats).detach()
    tensor([[[-1.0000, -0.3333]]])
    """
    if kwargs.pop("stats", None) is not None:
        raise TypeError("moments only measures the input, so it does not take stats")
    if isinstance(operator, ActivatedLayer):
        hooks = _private.pre_hooks(vars(operator)).keys() - {_private.IDLE_HOOK}
        if hooks or type(operator).forward is not operator._own_forward[0]:
            raise TypeError(
                "operator has a forward of its own or a forward pre-hook, which may change the "
                "input; call moments with the layer's function, on what that is given"
            )
        return type(operator).forward(operator, input, *args, **kwargs, stats=MEASURE)
    if not any(operator is each for each in _FUNCTIONS):
        raise TypeError(
            "operator must be a layer of pynorm.torch without a gate, or one of its functions "
            f"{', '.join(each.__name__ for each in _FUNCTIONS)}; got {operator!r}"
        )
    return operator(input, *args, **kwargs, stats=MEASURE)
