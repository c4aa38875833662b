"""The table of suites: their cases, and by default who runs them in which modes."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from benchmarks.contest import Case, Contest
from benchmarks.models import tables as models
from benchmarks.models.contest import ModelContest
from benchmarks.norms import controlled
from benchmarks.norms import tables as norms
from benchmarks.norms.contest import NormContest


@dataclasses.dataclass(frozen=True)
class Suite:
    about: str
    cases: Sequence[Case]
    contest: type[Contest] = NormContest
    ours: tuple[str, ...] = ("pynorm.torch",)
    peers: tuple[str, ...] = ("eager", "floor", "streaming-floor")
    modes: tuple[str, ...] = ("forward", "backward")
    threads: tuple[int, ...] = ()  # none stands for all
    memory: bool = False  # whether to measure it
    graphs: bool = True  # whether a GPU replays the calls, which leaves out the host


_Grid = partial(Suite, peers=("eager",), threads=(2, 1))
_Plain = partial(Suite, ours=("pynorm",), modes=("step",))
_Controlled = partial(_Plain, contest=controlled.ControlledContest, modes=("forward", "step"))
_Modules = partial(Suite, contest=ModelContest, modes=("forward", "step"), graphs=False)
_Eager = partial(_Modules, ours=("converted",), peers=("eager",), memory=True)
_Compiled = partial(_Modules, ours=("converted-compile", "backend"), peers=("compile",))

SUITES = {
    "norms": Suite("every operator, on shapes from real models", norms.COMMON),
    "fused": Suite("the fused forms", norms.FUSED),
    "backward": _Grid("rows, planes and batches of 1 to 16 MiB", norms.GRID, modes=("backward",)),
    "forward": _Grid(
        "the same, and channels last", [*norms.GRID, *norms.CHANNELS_LAST], modes=("forward",)
    ),
    "gpu": Suite("norms and fused forms, sized for a GPU", norms.GPU, peers=("eager", "floor")),
    "jax": Suite(
        "pynorm.jax beside jax.numpy",
        norms.COMMON,
        ours=("pynorm.jax",),
        peers=("jax",),
        graphs=False,
    ),
    "second-order": Suite(
        "gradients of a gradient",
        norms.SECOND_ORDER,
        peers=("eager",),
        modes=("penalty",),
        memory=True,
        graphs=False,
    ),
    "threads": _Plain("all threads over one", norms.IN_CACHE, peers=("pynorm@1",)),
    "crowded": _Plain(
        "64 threads over one, on 256 KiB", norms.SMALL, ours=("pynorm@64",), peers=("pynorm@1",)
    ),
    "growth": _Plain("64 MiB, and ten times that", norms.GROWING, peers=()),
    "residual": _Plain(
        "the fused add over a separate one", norms.RESIDUAL, peers=("unfused",), modes=("forward",)
    ),
    "statistics": _Controlled(
        "masks, segments, moments and given statistics", controlled.cases(), peers=("plain",)
    ),
    "statistics-growth": _Controlled("ten times as much", controlled.cases(10), peers=("plain",)),
    # On more threads, PyTorch would be timed on waking them.
    "layers": _Eager("the cost of a small call", models.LAYERS, threads=(1,), memory=False),
    "blocks": _Compiled("a norm and its neighbours, compiled", models.BLOCKS, modes=("step",)),
    "models": _Eager("whole models, before and after convert", models.MODELS),
    "norm-heavy": _Eager(
        "U-Nets, VAEs and ResNet-50 from MONAI, diffusers and transformers",
        models.NORM_HEAVY,
        ours=("converted", "recomputed"),
    ),
    "compiled": _Compiled("whole models, compiled", models.MODELS),
    "gpu-models": _Eager("whole models in the precisions of a GPU", models.GPU_MODELS),
    "gpu-compiled": _Compiled("some of those, compiled", models.GPU_COMPILED),
}
