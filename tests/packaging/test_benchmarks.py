"""The benchmark, on tiny arrays: it runs, it refuses wrong results, and it reports what it got."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # last, or the source would hide an installed pynorm

from benchmarks import __main__ as command  # noqa: E402
from benchmarks import ranks, report, scratch, timers  # noqa: E402
from benchmarks.contest import Row, new_row  # noqa: E402
from benchmarks.models import contest as models  # noqa: E402
from benchmarks.norms import contenders, with_torch  # noqa: E402
from benchmarks.suites import SUITES  # noqa: E402

pytestmark = pytest.mark.usefixtures("set_threads")


def rows_of(arguments):
    options = command.make_parser().parse_args([*shlex.split(arguments), "--tiny", "--rounds=1"])
    runner, cases = command.choose(options)
    rows = [new_row(case, 1) for case in cases]
    for case, row in zip(cases, rows, strict=True):
        runner.measure(case, row)
    return runner.suite, rows


@pytest.mark.parametrize(
    "arguments",
    [
        *(name for name, suite in SUITES.items() if suite.graphs),
        "jax --filter '^(l2|group 32 last|batch) '",
        "fused --ours pynorm pynorm.jax --peers jax --modes forward step",
        "--random 24 --ours pynorm pynorm.torch pynorm@baseline --peers floor",
        "second-order",
        "second-order --filter silu --ours pynorm.jax --peers jax",
        "layers --filter 'transposed|[+]'",
        "models --modes forward",
        "norm-heavy --case 'ResNet-50, channels last, float32' --modes step",
        "gpu-models --filter 'dit|vae'",
        "blocks --ours converted --peers eager",
        "blocks --case 'AdaLN 8x256x1152, float32' --ours backend",
        "--filter '^layer 1x' --peers compile",
    ],
)
def test_everyone_is_right_and_is_timed(arguments):
    suite, rows = rows_of(arguments)
    for row in rows:
        assert not row["failures"], row["case"]
        for mode in suite.modes:
            has_mode = mode == "forward" or not row["case"].startswith(("quantized", "moments"))
            assert list(row["figures"][mode]) == [*suite.ours, *suite.peers] * has_mode, row["case"]
    text = report.text({"command": "", "conditions": "", "ours": suite.ours, "rows": rows})
    assert all(f"| {row['case']} " in text for row in rows)


@pytest.mark.parametrize("name", ["y", "dx", "dweight", "dbias"])
@pytest.mark.parametrize("case", ["^layer 98x96 ", "^group 32 last .*float32"])
def test_a_result_of_ours_beyond_its_bound_fails(case, name, monkeypatch):
    def spoilt(case, tensors):
        passes = with_torch.ours(case)(tensors)
        if name == "y":
            return dataclasses.replace(passes, forward=lambda: passes.forward() * 1.0001)
        found = passes.record(False)()
        return dataclasses.replace(
            passes, record=lambda _: lambda: found | {name: found[name] * 1.01}
        )

    monkeypatch.setattr("benchmarks.norms.contest._SAMPLE", 2**12)  # so that it is only a part
    monkeypatch.setitem(contenders.CONTENDERS, "pynorm", lambda c: lambda t: spoilt(c, t))
    _, (row,) = rows_of(f"--filter '{case}' --ours pynorm pynorm.torch --peers")
    assert list(row["failures"]) == ["pynorm"]
    assert row["failures"]["pynorm"].startswith(f"WrongResult: {name} is off")


def test_a_wrong_peer_is_not_timed(monkeypatch):
    def without_its_activation(case):
        return with_torch.eager(dataclasses.replace(case, activation=None))

    monkeypatch.setitem(contenders.CONTENDERS, "eager", without_its_activation)
    _, (row,) = rows_of("--filter silu --peers eager")
    assert list(row["figures"]["forward"]) == ["pynorm.torch"]


def test_a_wrong_model_fails(monkeypatch):
    monkeypatch.setitem(
        models.CONTENDERS, "converted", lambda model: lambda input: 2 * model(input)
    )
    _, (row,) = rows_of("layers --case 'LayerNorm, float32'")
    assert "differ from PyTorch's" in row["failures"]["converted"]


def test_memory_is_the_peak_and_what_is_held():
    def call():
        return torch.ones(1000).repeat(3)[:2000].clone()

    assert timers.CpuTimer(0).memory(call) == (20000, 8000)


def test_the_report():
    def row(case, **seconds):
        figures = {"backward": {name: {"seconds": [time]} for name, time in seconds.items()}}
        return Row(case=case, bytes=2**20, threads=2, figures=figures, errors={}, failures={})

    rows = [row("a 1", ours=1, p=8, q=9, floor=0.5), row("b 2", ours=2, p=3, q=1, floor=0.25)]
    text = report.text({"command": "run", "conditions": "", "ours": ["ours"], "rows": rows})
    assert {
        "| a 1 | 1000 | 2.00 | 8.00 p |",
        "| ours, 2 threads | backward | 2 "
        "| 2.00 (0.50) | 3.46 (1.50) | 2.12 (0.50) | 4.00 (8.00) |",
        "Lost: ours, 2 threads, backward, b 2, 0.50 of q",
        "run --threads 2 --case 'b 2'",
    } <= {" ".join(line.split()) for line in text.splitlines()}


def test_the_command_repeats_a_case(tmp_path):
    saved = tmp_path / "results.json"
    arguments = ["--tiny", "--random", "2", "--seed", "3", "--peers", "eager", "--threads", "1"]
    text = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *arguments, "--json", saved],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=tmp_path,
        text=True,
    )
    assert text == report.text(json.loads(saved.read_text())) + "\n"
    repeat = text.split("python -m benchmarks")[1].splitlines()[0]
    _, (row,) = rows_of(repeat)
    assert f"| {row['case']} " in text and list(row["figures"]["forward"])[1:] == ["eager"]


def test_ranks(capsys):
    ranks.main(["threads", "--tiny", "--rounds=1"])
    assert capsys.readouterr().out.count("| batch ") == len(ranks.CASES)


def test_scratch(capsys):
    scratch.main(["--filter", "add_rms"])
    assert 0 <= float(capsys.readouterr().out.split("|")[-2].strip(" %")) < 10
