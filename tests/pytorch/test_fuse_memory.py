"""Values that are also used elsewhere, or changed in place, stay right."""

import copy

import pytest
import torch
import torch.nn.functional as F

from .fusing import Traced, assert_same, fused, step
from .test_fuse_patterns import IMAGES, found_in, llama, model_of, rms

LEFT = "left: one of its steps is also used elsewhere, or its input changes between them"
CASES = {}


def case(*expected):
    return lambda function: CASES.update({function.__name__: (function, list(expected))})


@case("batch")
def returned_before_the_activation(m, x, r):
    y = m.batch(x)
    return y.relu(), y


@case("batch + skip")
def used_before_the_activation(m, x, r):
    y = m.batch(x)
    y += r
    doubled = 2 * y
    return y.relu_(), doubled


@case("batch")
def a_view_sees_the_writes(m, x, r):
    y = m.batch(x)
    view = y[0]
    y += r
    return y.relu_(), view + 1


@case("batch + skip")
def a_view_is_written(m, x, r):
    y = m.batch(x) + r
    y[0].mul_(-1)
    return y.relu_()


@case("batch + skip")
def a_later_view_sees_later_writes(m, x, r):
    y = m.batch(x)
    y += r
    view = y.view(-1)
    y.mul_(2)
    return view + 1


@case("batch")
def added_into_an_input(m, x, r):
    r += m.batch(x)
    return r.relu()


@case("batch + skip + relu")
def added_into_a_temporary(m, x, r):
    skip = r * 2
    skip += m.batch(x)
    return skip.relu()


@case("batch")
def the_skip_changes_before_the_sum(m, x, r):
    y = m.batch(x)
    r[0].mul_(3)
    return (y + r).relu()


@case("batch + skip")
def the_skip_changes_before_the_activation(m, x, r):
    y = m.batch(x) + r
    r[0] = 1
    return y.relu()


@case("batch + skip + relu")
def the_skip_changes_afterwards(m, x, r):
    skip = r * 2
    y = (m.batch(x) + skip).relu()
    skip.mul_(3)
    return y, skip


@case("batch", "batch + skip")
def one_layer_twice(m, x, r):
    return m.batch(x) + m.batch(r * 2 + 1)


@case("batch")
def the_statistics_are_read_before_the_skip_is_known(m, x, r):
    y = m.batch(x)
    return y + r * m.batch.running_mean[:, None, None].clone()


@case("group")
def the_activation_is_not_differentiated(m, x, r):
    y = m.group(x)
    with torch.no_grad():
        y = F.silu(y)
    return y * r


@case("rms")
def the_sum_is_not_differentiated(m, x, r):
    with torch.no_grad():
        total = x + r
    return rms(total) * r


@case("rms")
def the_sum_is_written_to_an_input(m, x, r):
    x += r
    return rms(x)


@case("rms + residual")
def the_sum_is_written_to_a_temporary(m, x, r):
    total = x * 2
    total += r
    return rms(total), total


@case("rms")
def the_sum_is_written_to_a_view(m, x, r):
    both = torch.stack([x, r])
    first = both[0]
    first += r
    return rms(first), both


@case("rms")
def the_sum_changes_before_the_norm(m, x, r):
    total = x + r
    total[0].mul_(2)
    total[1].add_(1)
    return rms(total)


@case("rms")
def a_term_changes_before_the_norm(m, x, r):
    total = x + r
    r[0].add_(1)
    return rms(total)


@case("rms")
def the_sum_is_used_before_the_weight_is_known(m, x, r):
    total = x + r
    weight = total.mean((0, 1, 2))
    return F.rms_norm(total, [4], weight), total


@case("rms + residual")
def the_weight_depends_on_the_sum(m, x, r):
    total = x + r
    return rms(total) * total.mean((0, 1, 2))


@case("rms")
def a_hook_sees_the_whole_gradient_of_the_sum(m, x, r):
    total = x + r
    if total.requires_grad:
        total.register_hook(lambda gradient: 2 * gradient)
    return rms(total)


@case("rms")
def the_sum_is_written_as_one_of_a_list(m, x, r):
    total = x + r
    torch._foreach_add_([total], [r])
    return rms(total)


@case("rms + residual")
def the_sum_needs_no_gradient(m, x, r):
    total = x.detach() + r.detach()
    return F.rms_norm(total, [4], m.w[:4]), total


@case("rms")
def an_augmented_product_of_matrices_is_not_in_place(m, x, r):
    skip = h = x.sin()
    h @= r[0, 0, :4]
    return rms(h) + skip


@case("rms")
def a_view_that_an_idle_dropout_makes_is_no_write(m, x, r):
    h = 2 * x[0, 0]
    with torch.no_grad():
        same = F.dropout1d(h, 0.5, False)
    return rms(h) + same


@case(LEFT)
def the_mean_square_is_returned(m, x, r):
    mean_square = x.square().mean(-1, keepdim=True)
    return x * (mean_square + 1).rsqrt(), mean_square


@case("left: the graph changes a tensor's shape in place, with transpose_")
def the_shape_changes(m, x, r):
    y = m.group(x)
    y.transpose_(2, 3)
    return y.relu()


@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_other_uses(function, expected):
    inputs = torch.randn(2, *IMAGES).unbind()
    backend = Traced(aot=function.__name__.endswith(("afterwards", "not_in_place")))
    assert fused(model_of(function), inputs, backend=backend) == expected


def test_an_input_that_changes_inside_a_spelled_out_norm():
    def function(m, x):
        factor = (x.square().mean(-1, keepdim=True) + 1).rsqrt()
        x.view(-1).add_(1)
        return x * factor

    with torch.inference_mode():
        assert found_in(function, IMAGES) == [LEFT]


def test_a_stream_that_is_written_after_its_norm():
    """Eager PyTorch allows it, because it saves the copy in float32."""

    def function(m, x, r):
        total = x + r
        total += llama(m, total)
        return total

    inputs = [torch.randn(3, 8, dtype=torch.bfloat16) for _ in range(2)]
    assert fused(model_of(function), inputs, tolerance=3e-2) == ["rms + cast + residual + weight"]


def test_a_hook_on_the_sum_may_come_through_an_alias():
    def function(m, x, r):
        total = x + r
        total.contiguous().register_hook(lambda gradient: 2 * gradient)
        return rms(total) + total

    # Against Dynamo's own graph, which in PyTorch 2.11 already differs from the function.
    model, inputs, backend = model_of(function), torch.randn(2, *IMAGES).unbind(), Traced()
    found, exact = (
        step(torch.compile(model, backend=b), model, inputs) for b in (backend, "eager")
    )
    assert_same(found, exact, 2e-5)
    assert [each.absorbed for each in backend.fusions] == [()]


@torch.compiler.nested_compile_region
def steered(stream):
    return stream.add_(1).sum()


def test_a_region_writes_also_when_it_is_used_again():
    def function(m, x, r):
        first, total = steered(x * 2), x + r
        second = steered(total)
        return rms(total), first, second

    with torch.no_grad():
        assert found_in(function, IMAGES, IMAGES) == ["rms"]


def test_one_batch_norm_runs_frozen_and_then_in_training():
    model = model_of(lambda m, x: (m.batch.eval()(2 * x), m.batch.train()(x).relu()))
    twin, x, backend = (
        copy.deepcopy(model),
        torch.randn(IMAGES, requires_grad=True),
        Traced(aot=True),
    )
    found = torch.compile(twin, backend=backend)(x)
    torch.testing.assert_close([found, twin.state_dict()], [model(x), model.state_dict()])
    assert backend.fusions[-1].absorbed == ("relu",)
