"""Norms with a mask, segments or given statistics, and `moments`, beside the plain calls."""

import dataclasses
import functools

import numpy as np
import torch

import pynorm
from benchmarks.contest import Call, Passes, WrongResult
from benchmarks.norms import floor
from benchmarks.norms.cases import EPS, Arrays, Norm, as_numpy
from benchmarks.norms.contenders import functions, plain_arrays
from benchmarks.norms.contest import require_bounds
from pynorm._verify import _accuracy

_CHECKED_VALUES = 2**24  # the reference takes no more, from the start of axis 0


@dataclasses.dataclass(frozen=True)
class Controlled:
    norm: Norm  # the plain call; with segments, of equal samples with the channels last
    control: str  # "padded", "gaps", "segments", "stats" or "moments"

    def __str__(self) -> str:
        return f"{self.control} {self.norm}"

    @property
    def nbytes(self) -> int:
        return self.norm.nbytes

    def tiny(self) -> "Controlled":
        return Controlled(self.norm.tiny(), self.control)

    def tensors(self, device: str, seed: int) -> dict[str, torch.Tensor]:
        """A third of the values are padding, or a tenth are gaps. Segments' lengths are random."""
        tensors, rng = self.norm.tensors(device, seed), np.random.default_rng(seed)
        samples, *_, length = shape = self.norm.shape
        if self.control == "padded":
            lengths = rng.integers(length // 3, length + 1, (samples, 1, 1))
            tensors["where"] = torch.from_numpy(np.arange(length) < lengths).to(device)
        elif self.control == "gaps":
            tensors["where"] = torch.from_numpy(rng.random(shape, np.float32) > 0.1).to(device)
        elif self.control == "segments":
            tensors |= {name: tensors[name].flatten(0, 1) for name in ("x", "dy")}
            total = len(tensors["x"])
            cuts = np.sort(rng.choice(total - 1, samples - 1, replace=False)) + 1
            tensors["segments"] = torch.tensor([0, *cuts, total], device=device)
        return tensors


def _ours(case: Controlled, tensors: Arrays) -> Passes:
    arrays = plain_arrays(tensors)
    if case.control not in ("stats", "moments"):
        return functions(pynorm, case.norm, arrays)
    operator = getattr(pynorm, case.norm.operator)
    measure = functools.partial(pynorm.moments, operator, arrays["x"], **case.norm.options())
    if case.control == "moments":
        return Passes(measure)
    return functions(pynorm, case.norm, arrays, stats=measure().stats)


def _geometric(case: Controlled, tensors: Arrays) -> Passes:
    """PyTorch Geometric's per-graph norms."""
    from torch_geometric import nn

    x, channels = tensors["x"].detach().requires_grad_(), case.norm.shape[-1]
    is_instance = case.norm.operator == "instance_norm"
    layer = nn.InstanceNorm(channels, EPS, affine=True) if is_instance else nn.LayerNorm(channels)
    layer.to(x.device).load_state_dict({name: tensors[name] for name in ("weight", "bias")})
    batch = torch.repeat_interleave(tensors["segments"].diff())
    forward = functools.partial(layer, x, batch, case.norm.shape[0])

    def record(repeated: bool) -> Call:
        inputs = forward(), [x, *layer.parameters()], tensors["dy"]
        return functools.partial(torch.autograd.grad, *inputs, retain_graph=repeated)

    return Passes(forward, record)


class ControlledContest:
    """The contender "plain" is the call without the control, or for `moments` a copy of x."""

    contenders = ("pynorm", "plain", "geometric")

    def __init__(self, case: Controlled, device: str, sets: int) -> None:
        self.case, self.device = case, device
        self.sets = [case.tensors(device, seed) for seed in range(sets)]

    def enter(self, contender: str) -> list[Passes]:
        case = self.case
        if contender == "pynorm":
            return [_ours(case, tensors) for tensors in self.sets]
        if contender == "geometric":
            return [_geometric(case, each) for each in self.sets if "segments" in each]
        plain = [case.norm.tensors(self.device, seed) for seed in range(len(self.sets))]
        if case.control == "moments":
            return [Passes(floor.passes(case.norm, each, streaming=True).forward) for each in plain]
        return [functions(pynorm, case.norm, plain_arrays(each)) for each in plain]

    def check(self, contender: str, modes: tuple[str, ...], is_ours: bool) -> float | None:
        if contender == "geometric":
            ours, theirs = (run(self.case, self.sets[0]).forward() for run in (_ours, _geometric))
            if not torch.allclose(torch.as_tensor(ours), theirs, atol=0.1):
                raise WrongResult("its y is not ours")
        if contender != "pynorm":
            return None
        tensors, norm = dict(self.sets[0]), self.case.norm
        rows = max(_CHECKED_VALUES // tensors["x"][0].numel(), 1)
        if "segments" in tensors:
            tensors["segments"] = tensors["segments"].clamp(max=rows)
        for name in tensors.keys() & {"x", "dy", "where"}:
            tensors[name] = tensors[name][:rows]
        arrays = {name: as_numpy(each) for name, each in tensors.items()}
        arguments, transfers = norm.arguments(arrays), (self._upload, as_numpy)
        if self.case.control == "moments":
            found = _accuracy.judge_moments(norm.operator, arguments, *transfers)
        else:
            if self.case.control == "stats":
                operator = getattr(pynorm, norm.operator)
                arguments["stats"] = pynorm.moments(operator, arrays["x"], **norm.options()).stats
            call = norm.operator, arguments, arrays["dy"], None
            found = _accuracy.judge(*call, _accuracy.run(*call, *transfers))
        require_bounds(found)
        return None

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}")).to(self.device)
        return bits.view(getattr(torch, array.dtype.name))


def cases(times: int = 1) -> list[Controlled]:
    """With `times` as many samples."""
    speech = Norm("batch_norm", (32 * times, 256, 1000), axis=1)
    table = Norm("batch_norm", (400_000 * times, 32), axis=1)
    image = Norm("group_norm", (times, 256, 256, 128), groups=32)
    graphs = [
        Norm(operator, (count * times, 40_000 // count, 64), groups=groups)
        for count in (40, 4000)
        for operator, groups in (("instance_norm", None), ("group_norm", 1))
    ]
    return [
        Controlled(speech, "padded"),
        Controlled(table, "gaps"),
        *(Controlled(each, "segments") for each in graphs),
        Controlled(dataclasses.replace(image, activation="silu"), "stats"),
        *(Controlled(each, "moments") for each in (speech, table, image)),
    ]
