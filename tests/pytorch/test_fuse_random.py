"""Random programs around norms and near-norms: the back end changes nothing that they compute."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F

from pynorm.torch import functional as ours

from .fusing import Traced, assert_same, step
from .test_fuse_patterns import model_of

# Each step makes the next value of the last one, {0}. Images and rows are both 8 wide.
SHAPE = (3, 8, 2, 8)
BEFORE = ["{0} + r", "r + {0}", "{0} * F.silu(r)", "{0}.clone().add_(r)", "{0} * 2", "{0}.mT.mT"]
BEFORE += ["torch.add({0}, r, alpha=2)", "{0} + r[0]", "{0}.to(memory_format=torch.channels_last)"]
_ROOT = "({0}.square().mean(-1, keepdim=True) + 0.1)"
_CENTRED = "({0} - {0}.mean(1, keepdim=True))"
NORMS = [
    *(f"m.{name}({{0}})" for name in ("layer", "rms", "group", "instance", "batch")),
    "F.layer_norm({0}, [8])",
    "F.group_norm({0}, 2)",
    "F.batch_norm({0}, None, None, training=True)",
    "F.normalize({0}, dim=-1) * 8**0.5",
    "ours.rms_norm({0}, [8], m.w, weight_offset=1.0)",
    "ours.add_layer_norm({0}, r, [8])[0]",
    "ours.group_norm({0}, 4, activation='silu')",
    "ours.batch_norm({0}, m.batch.running_mean, m.batch.running_var, training=True, skip=r)",
    "{0} * " + _ROOT + ".rsqrt()",
    "{0} / " + _ROOT + ".sqrt()",
    _CENTRED + " * ({0}.var(1, False, True) + 0.1) ** -0.5",
    # Near misses.
    "{0} * " + _ROOT + ".rsqrt().detach()",
    "{0} * " + _ROOT + ".rsqrt().to(torch.int32)",
    "r * " + _ROOT + ".rsqrt()",
    _CENTRED + " * ({0}.var(1, True, True) + 0.1).rsqrt()",
    _CENTRED + " * ({0}.var(3, False, True) + 0.1).rsqrt()",
]
_FACTORS = ["m.w", "m.w[:, None, None]", "(1 + m.w)", "(1 + m.w.view(8, 1, 1))", "(m.w > 1)", "1"]
_FACTORS += ["(1 + r[:, :1, :1])", "r[:, :, :1, :1]", "r.sigmoid()", "{0}.sigmoid()", "0.5"]
AFTER = [
    ["{0} * " + factor for factor in _FACTORS],
    ["{0} + m.b", "{0} + m.b[:, None, None]", "{0} - m.b", "{0} + r[:, :1, :1]", "{0} + 0"],
    ["{0} + r", "{0}.add_(r)", "{0} * F.silu(r)", "{0} + x"],
    ["{0}.relu()", "{0}.relu_()", "F.gelu({0})", "F.leaky_relu({0}, 0.3)", "F.silu({0}, True)"],
]
ANYWHERE = ["{0}.contiguous()", "{0}.transpose(1, 3)", "F.dropout({0}, 0.0)", "{0}.detach()"]
ANYWHERE += ["{0}.flatten(2).view(3, 8, 2, 8)", "{0}.double().float()", "{0}.to('cpu')"]
# These go between the steps, and take any value so far.
DISTURBANCES = [
    "{0}.add_(1)",
    "{0}[0] = 1",
    "{0}.mT.mul_(2)",
    "{0}.detach().neg_()",
    "torch._foreach_add_([{0}], [x.detach().cos()])",
    "torch.neg(x.detach(), out={0}.detach())",
    "with torch.no_grad(): m.w.mul_(2)",
    "with torch.no_grad(): m.batch.running_var.add_(1)",
    "kept.append({0})",
    "kept.append({0}[0])",
    "kept.append({0} * 2)",
    "kept.append(m.batch.running_mean.clone())",
    "if {0}.requires_grad: {0}.register_hook(lambda gradient: 3 * gradient)",
    "if {0}.requires_grad: {0}.contiguous().register_hook(lambda gradient: 3 * gradient)",
]


def random_source(rng):
    steps = [*rng.sample(BEFORE, rng.randint(0, 1)), rng.choice(NORMS)]
    steps += [rng.choice(choices) for choices in AFTER if rng.random() < 0.5]
    if rng.random() < 0.4:
        steps.insert(rng.randint(0, len(steps)), rng.choice(ANYWHERE))
    lines, names = ["kept = []"], ["r", "x"]
    for each in steps:
        mode = "with torch.no_grad(): " * (rng.random() < 0.04)
        lines.append(f"{mode}v{len(names)} = {each.format(names[-1])}")
        names.append(f"v{len(names)}")
        if rng.random() < 0.3:
            lines.append(rng.choice(DISTURBANCES).format(rng.choice([*names, *names[-2:]])))
    return "\n    ".join(["def program(m, x, r):", *lines, f"return {names[-1]}, *kept"])


def check(seed):
    """The number of fused calls in this seed's program."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    source, scope = random_source(rng), {"torch": torch, "F": F, "ours": ours}
    exec(source, scope)
    model, inputs = model_of(scope["program"]), torch.randn(2, *SHAPE).unbind()
    backend = Traced()

    def outcome(backend=None):
        torch.compiler.reset()
        twin = copy.deepcopy(model)
        return step(torch.compile(twin, backend=backend) if backend else twin, twin, inputs)

    for has_gradients in True, False:
        with torch.set_grad_enabled(has_gradients):
            try:
                exact = outcome()
            except RuntimeError:  # it writes what autograd needs
                continue
            if "contiguous().register_hook" in source:  # which Dynamo 2.11 itself gets wrong
                exact = outcome("eager")
            try:
                assert_same(outcome(backend), exact, 1e-4)
            except Exception as error:
                raise AssertionError(f"seed {seed}:\n{source}") from error
            return sum(each.reason is None for each in backend.fusions)
    return 0


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_a_random_program_gives_the_same_results_gradients_and_state(first):
    assert sum(map(check, range(first, first + 20))) >= 8
