"""Real processes for the tests. Importing torch takes longer than a tiny job, so most are forked after that."""

import atexit
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[1]
_TIMEOUT = 600
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


def _environment():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def accelerate_launch(*arguments):
    """Run the launcher itself, with one process."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "--cpu", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=_environment(), capture_output=True, text=True, timeout=_TIMEOUT)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_script(arguments, environment, folder):
    import torch

    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    sys.argv = arguments
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # as at the end of any other Python, which multiprocessing leaves out


def run_forked(*arguments, processes=1):
    """Run a script in each process, with the variables that `accelerate launch` would give it.

    The result's `returncode` is that of the last process.
    """
    ranks = [{}]
    if processes > 1:
        group = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1"}
        group["MASTER_PORT"] = free_port()
        ranks = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = []
        for stream in ("out", "err"):
            (folder / stream).touch()
        for rank in ranks:
            environment = _environment() | {"OMP_NUM_THREADS": "1"} | {key: str(value) for key, value in rank.items()}
            jobs.append(_SERVER.Process(target=_run_script, args=(list(map(str, arguments)), environment, folder)))
            jobs[-1].start()
        try:
            for job in jobs:
                assert wait([job.sentinel], _TIMEOUT), (folder / "err").read_text()[-4000:]
                job.join()
        finally:
            for job in jobs:
                job.kill()
        out, err = ((folder / stream).read_text() for stream in ("out", "err"))
    codes = [job.exitcode for job in jobs]
    assert all(codes) or not any(codes), f"The processes ended with {codes}: {err[-4000:]}"
    return subprocess.CompletedProcess(arguments, codes[-1], out, err)
