"""Whether a fused call is expected to beat Inductor, which fuses nothing across it."""

from pynorm.torch._fuse._match import Match
from pynorm.torch._fuse._nodes import example, layout
from pynorm.torch._norm import CHANNEL_KINDS
from pynorm.torch._stepping_aside import _LEAST_ON_A_GPU

# With fewer values, the host's time to call an operator is more than its kernel can save.
_LEAST_ON_A_CPU = 1 << 20


def why_slower(match: Match) -> str | None:
    y = example(match.y)
    is_over_rows = match.norm.kind not in CHANNEL_KINDS and _has_innermost_axis(match)
    if y.is_cuda and (is_over_rows or match.norm.kind in ("batch", "instance")):
        return "on a GPU, Inductor runs it at about the speed of a copy"
    least = _LEAST_ON_A_GPU if y.is_cuda else _LEAST_ON_A_CPU
    if is_over_rows:  # Inductor is at its best on those, and more so forward or on a norm alone
        least *= 1 if y.requires_grad else 4
        least *= 1 if match.other is not None or "modulation" in match.absorbed else 4
    elif y.is_cpu and match.norm.kind in CHANNEL_KINDS and _has_innermost_axis(match):
        least //= 4  # and at its worst with channels last
    size = y.numel()  # if dynamic, the first that was seen: a guard on it would add graphs
    if (size if isinstance(size, int) else size.node.hint) < least:
        return "it is too small to be worth a call"
    return None


def _has_innermost_axis(match: Match) -> bool:
    return not set(layout(example(match.y))[-1:]).isdisjoint(match.norm.axes)
