"""Turns a layer's forward into a program that calls our kernels, if all of it is accounted for."""

import concurrent.futures
import contextlib
import logging
import operator
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import get_autocast_dtype, is_autocast_enabled, nn

from pynorm.torch import _private
from pynorm.torch._convert._guards import Guards, Mismatch, defined
from pynorm.torch._convert._sandbox import HOLDS_LAYERS, Sandbox
from pynorm.torch._convert._trace import Trace
from pynorm.torch._convert._variant import FAILS, NO_NORM, Call, Variant
from pynorm.torch._norm import CHANNEL_KINDS, Norm
from pynorm.torch._recognize._calls import CASTS, VIEWS, name_of, written_by
from pynorm.torch._recognize._match import Match, is_safe, is_supported
from pynorm.torch._recognize._memory import Memory
from pynorm.torch._recognize._norms import norms_ending_at
from pynorm.torch._recognize._rewrite import Rewrite
from pynorm.torch._recognize._stages import grown
from pynorm.torch._recognize._tidy import tidy
from pynorm.torch._recognize._values import example, shares_memory
from pynorm.torch._recognize._views import is_view
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._routes._run import run


def variant_for(owner: Any, layer: nn.Module, call: Call, is_survey: bool) -> Variant:
    """Traces `owner.forward`, on a thread that has none of the caller's modes or hooks."""
    if (fakes := _private.new_fakes()) is None:
        return Variant(lambda _: (), None, "this release of PyTorch cannot trace it for pynorm")
    with fakes:  # PyTorch 2.11 crashes once the first thread that entered one has ended
        autocast = {e: (is_autocast_enabled(e), get_autocast_dtype(e)) for e in ("cpu", "cuda")}
    autocast[call.device.type] = (call.autocast is not None, call.autocast or torch.bfloat16)

    def isolated() -> Variant:
        for device, (enabled, dtype) in autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        with fakes, _without_logs():
            return _variant(owner, layer, call, is_survey)

    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        try:
            future = thread.submit(isolated)
        except RuntimeError:  # the main thread has ended
            return Variant(lambda _: (), None, "no thread could be started to trace it")
        return future.result()


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Fake tensors log each operation that fails, as many do on a shape that was only guessed."""
    logger, thread = logging.getLogger(_private.FAKE_TENSOR_LOG), threading.get_ident()
    logger.addFilter(is_anothers := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)


def _variant(owner: Any, layer: nn.Module, call: Call, is_survey: bool) -> Variant:
    guards, reasons, is_final = Guards(), [], True
    for inlines in (True, False)[: 1 + any(layer.children())]:
        trace = Trace(guards, call.lengths, call.device)
        try:
            Sandbox(trace, layer, inlines, is_survey).run(owner, call)
            match, text = _rewritten(trace)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
        except Exception:  # the forward is anybody's
            reasons.append(FAILS)
        else:
            code = trace.graph.python_code(root_module="")
            program = defined(code.src, code.globals)["forward"]
            read = guards.function(trace.inputs)
            return Variant(read, program, text, _uses_the_batch(match.norm))
        is_final &= not trace.has_seen_shapes
    return Variant(guards.function(()), None, reasons[0], is_final=is_final)


def _rewritten(trace: Trace) -> tuple[Match, str]:
    tidy(graph := trace.graph)
    memory = Memory(graph, trace.free)
    found = (each for node in reversed(graph.nodes) for each in norms_ending_at(node, memory))
    match = next((each for each in found if is_supported(each) and is_safe(each)), None)
    if match is None or match.y in trace.inlined:  # which is for that sublayer to convert
        raise Mismatch(HOLDS_LAYERS if match or _calls_sublayers(trace) else NO_NORM)
    match = grown(match)
    _account_for_the_rest(trace, match)
    for node in match.numbers():
        trace.pin(node)
    if not match.norm.training and match.format_for is None:  # spelled out, so they may learn
        for statistic in match.running_mean, match.running_var:
            trace.pin_without_gradient(statistic)
    text = _describe(match, trace)

    rewrite = Rewrite(match)
    norm, x, weight, bias, operands = rewrite.call()
    with graph.inserting_before(rewrite.following):
        if match.format_for is not None:
            norm = norm._replace(memory_format=graph.call_function(match.format_for, (x,)))
        if _uses_the_batch(norm):
            norm = norm._replace(process_group=trace.group)
        route = graph.call_function(forward_route, (x, weight, bias, *operands.values()))
        call = graph.call_function(run, (route, norm, x, weight, bias, operands))
        y = call if match.residual is None else graph.call_function(operator.getitem, (call, 0))
    y.meta["example_value"] = example(match.before_views())
    rewrite.finish({match.y: rewrite.viewed(y)})
    if norm.kind == "instance":  # whose result, unlike the original's, may have channels last
        for node in graph.nodes:
            if node > y and node.target in ("view", "view_as") and is_view(node):
                node.target = node.target.replace("view", "reshape")
    return match, text


def _uses_the_batch(norm: Norm) -> bool:
    return norm.kind == "batch" and norm.training


def _account_for_the_rest(trace: Trace, match: Match) -> None:
    """The program keeps the other nodes. Those on the input's way must leave its values alone."""
    on_its_way = set(trace.tensors)
    for node in trace.graph.nodes:
        if isinstance(example(node), int) or node.op == "output":
            continue
        if not on_its_way.isdisjoint(node.all_input_nodes):
            on_its_way.add(node)
            name = name_of(node)
            is_kept = name in (*VIEWS, *CASTS, "clone") or node.target == "__call__"
            if not (is_kept or node in match.nodes):
                raise Mismatch(f"its forward applies {name}, which is no stage of its norm")
        for each in filter(None, written_by(node) or ()):
            if any(shares_memory(each, tensor) for tensor in trace.tensors):
                raise Mismatch("its forward changes its input in place")
    if not on_its_way.isdisjoint([match.weight, match.bias, match.scale, match.shift]):
        raise Mismatch("its forward takes a weight or a bias from its arguments")
    if match.x not in on_its_way:
        raise Mismatch("its forward does not normalize its input")
    if match.total is not None and match.total.users.keys() - match.nodes:
        raise Mismatch("its forward hands on the sum that it normalizes")


def _describe(match: Match, trace: Trace) -> str:
    """As a call of one of pynorm's functions."""
    norm, rank = match.example_norm(), example(match.x).dim()
    axes = sorted(norm.axes)
    options = [f"eps={norm.eps:g}"]
    if norm.kind == "group":
        options.insert(0, f"num_groups={norm.num_groups}")
    elif norm.kind not in CHANNEL_KINDS and axes != [rank - 1]:
        options.append(f"axis={axes[0] if len(axes) == 1 else tuple(axes)}")
    if norm.weight_offset:
        options.append(f"weight_offset={norm.weight_offset:g}")
    if activation := norm.activation or norm.gate_activation:
        options.append(f"activation={activation!r}")
    if norm.gate_first:
        options.append("gate_first=True")
    name = "l2_normalize" if norm.kind == "l2" else f"{norm.kind}_norm"
    prefix = "gated_" if match.gate else "add_" if match.residual else ""
    text = f"{prefix}{name}({', '.join(options)})"
    if example(match.x).shape != tuple(trace.shape):
        text += " of a view"
    return text + ", with its sublayers" * _calls_sublayers(trace)


def _calls_sublayers(trace: Trace) -> bool:
    return any(node.target == "__call__" for node in trace.graph.nodes)
