"""Random shapes, axes, strides, dtypes and options."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import verify
from support.fuzz import fuzz
from support.random_cases import random_case

CASES = st.randoms(use_true_random=False).map(lambda rng: random_case(rng, most_values=20000))


# By name, since importing PyTorch's test utilities loads a profile of theirs.
@settings(settings.get_profile("seeded"), max_examples=300)
@given(case=CASES)
def test_any_call_is_within_bounds(backend, case):
    verify(backend, *case.build())


def test_spoilt_calls_are_refused_cleanly():
    counts, _ = fuzz(500, seed=0)
    assert counts["right"] == 500
    assert counts["spoilt and refused"] > 300
