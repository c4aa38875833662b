"""PyTorch's own samples for its norms, with PyTorch in float64 as the oracle."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import pynorm.torch

from .support import on_kernels, value_and_gradients

FUNCTIONS = ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize"]
MODULES = [
    name
    for name in pynorm.torch.__all__
    if "Norm" in name and name not in ("SyncBatchNorm", "GatedRMSNorm")
]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def op_info(name):
    return next(op for op in op_db if op.full_name == f"nn.functional.{name}")


def module_info(name):
    return next(info for info in module_db if info.module_cls is getattr(torch.nn, name))


def copied(tree, dtype=None):
    def leaf(tensor):
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, tree)


def outcome(function, arguments, keywords, module=None):
    """The result, every gradient, and the state that the call leaves."""
    tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
    tensors += [] if module is None else [*module.parameters(), *module.buffers()]
    leaves = [each for each in tensors if each.requires_grad]
    return value_and_gradients(functools.partial(function, **keywords), arguments, leaves) + tensors


def assert_agree(found, exact, dtype):
    assert found[0].dtype == dtype
    for each, wanted in zip(found, exact, strict=True):
        if found[0].numel() == 0:
            wanted = wanted.nan_to_num(0)  # PyTorch's parameter gradients of nothing are NaN
        scale = max(1, wanted.abs().max().item()) if wanted.numel() else 1
        assert_close(each.to(wanted), wanted, rtol=0, atol=TOLERANCES[dtype] * scale)


def with_float32_eps(name, keywords, positional_count, dtype):
    """RMS norm's default eps follows the dtype, so the float64 oracle must be told it."""
    if "rms" in name.lower() and dtype != torch.float64 and positional_count < 4:
        return keywords | {"eps": keywords.get("eps") or torch.finfo(torch.float32).eps}
    return keywords


@pytest.mark.parametrize("noncontiguous", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_op_db(name, dtype, noncontiguous):
    on_our_kernels = 0
    for sample in op_info(name).sample_inputs("cpu", dtype, requires_grad=True):
        sample = sample.noncontiguous() if noncontiguous else sample
        arguments, keywords = (sample.input, *sample.args), sample.kwargs
        exact_keywords = with_float32_eps(name, keywords, len(arguments), dtype)
        exact = outcome(getattr(F, name), *copied((arguments, exact_keywords), torch.float64))
        function = getattr(pynorm.torch.functional, name)
        if is_covered(sample):
            with on_kernels():
                assert_agree(outcome(function, arguments, keywords), exact, dtype)
            on_our_kernels += 1
        else:
            theirs = outcome(getattr(F, name), *copied((arguments, keywords)))
            assert_close(outcome(function, *copied((arguments, keywords))), theirs, equal_nan=True)
    assert on_our_kernels


def is_covered(sample):
    options = {"p": 2, "eps": 0, "momentum": 0} | sample.kwargs
    in_range = (options["eps"] or 0) >= 0 and 0 <= options["momentum"] <= 1
    return in_range and options["p"] == 2 and sample.input.dim() > 0 and sample.input.numel() > 0


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if op_info(name).error_inputs_func])
def test_op_db_errors(name):
    for error in op_info(name).error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(pynorm.torch.functional, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_module_db(name, dtype, training):
    info = module_info(name)
    samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
    assert samples
    for sample in samples:
        made, call = sample.constructor_input, sample.forward_input
        ours = getattr(pynorm.torch, name)(*made.args, **made.kwargs).to(dtype).train(training)
        theirs = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        assert repr(ours) == repr(theirs)
        assert_close(ours.state_dict(), theirs.state_dict())
        for parameter in ours.parameters():
            torch.nn.init.normal_(parameter)
        theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
        if theirs.eps is None:
            theirs.eps = torch.finfo(dtype).eps
        theirs.double()
        for _ in range(2):  # the second call meets running statistics that have moved
            exact = outcome(theirs, copied(call.args, torch.float64), {}, theirs)
            assert_agree(outcome(ours, call.args, {}, ours), exact, dtype)
        if call.args[0].numel():
            with on_kernels():
                ours(*call.args).sum().backward()
