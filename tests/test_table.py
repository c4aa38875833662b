import pytest
from cases import verify
from table import TABLE


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_within_bounds(backend, case):
    verify(backend, *case.build())
