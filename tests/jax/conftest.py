import importlib.util
import os

import pytest

if importlib.util.find_spec("jaxlib") is None:
    collect_ignore_glob = ["test_*.py"]

# Read when JAX starts. A GPU is shared with the other tests.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Compiling is most of these tests' time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    jax = importlib.import_module("jax")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
