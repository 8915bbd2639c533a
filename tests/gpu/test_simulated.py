"""The code for a GPU, on the simulated one."""

import json
import subprocess
import sys

import pytest

from detox.methods import shipped_methods
from tests.gpu import simulated_device
from tests.processes import ROOT

pytestmark = pytest.mark.skipif(not simulated_device.is_possible(), reason="needs Linux, g++ and a CPU build of torch")


def run_python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-6000:]
    return finished


@pytest.mark.parametrize("options", [[], ["--kernels"]], ids=["without Triton", "with Triton"])
def test_the_tests_that_need_a_gpu_pass(tmp_path, options):
    inner_tests = ["-m", "pytest", "tests/gpu/on_device", f"--basetemp={tmp_path}/inner", "-p", "no:cacheprovider"]
    finished = run_python("-m", simulated_device.__name__, *options, *inner_tests)
    assert " passed" in finished.stdout


@pytest.mark.reference(minutes=4)
def test_the_gpu_checks_rehearsal_runs_to_the_end(tmp_path):
    run_python("-m", "eval.benchmarks.gpu", "--rehearse", f"--output={tmp_path}/figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    runs = figures["runs"].values()
    assert {run["hardware"] for run in runs} == {figures["hardware"]} == {simulated_device.NAME}
    assert {method for run in runs for method in run["methods"]} == set(shipped_methods())
    assert {run["architecture"] for run in runs} == {"gpt2", "llama", "qwen3"}
    assert {run["processes"] for run in runs} == {1, 2}
    assert all(run["strengths_tried"] > 0 for run in runs)
    assert len(figures["runs"]["guards"]["systems"]) == 3


@pytest.mark.reference(minutes=1)
def test_the_kernels_compile_for_real_gpus_and_fit_their_shared_memory():
    shared_bytes = json.loads(run_python("-m", "tests.gpu.compile_kernels").stdout)
    assert len(shared_bytes) == 4
    assert max(shared_bytes.values()) <= 64 * 1024  # what a T4 has, which is the least
