import subprocess
import sys

import pytest


def output_of(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("imports", ["pynorm, torch", "torch, pynorm"])
def test_one_openmp_runtime_serves_both_in_either_order(imports):
    script = f"""
import {imports}, threadpoolctl
pynorm.layer_norm(torch.randn(512, 512))
torch.set_num_threads(3)
print([pool["user_api"] for pool in threadpoolctl.threadpool_info()].count("openmp"))
print(threadpoolctl.ThreadpoolController().select(user_api="openmp").info()[0]["num_threads"])
"""
    assert output_of(script).split() == ["1", "3"]


def test_the_compiler_is_not_imported_for_eager_use():
    script = """
import sys, torch, pynorm.torch
pynorm.torch.convert(torch.nn.LayerNorm(4))(torch.ones(4)).sum().backward()
print("torch._dynamo" in sys.modules)
"""
    assert output_of(script) == "False"


def test_without_pytorch_the_error_says_what_to_install():
    script = """
import sys
sys.modules["torch"] = None
try:
    import pynorm.torch
except ImportError as error:
    print(error)
"""
    assert "needs PyTorch 2.11 or later" in output_of(script)
