"""Fixtures for all tests. They import torch late, since it reads the variables below as it is imported."""

import gc
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from filelock import FileLock

from tests.processes import ROOT, run_forked

# What is bit for bit the same is so on a CPU, and tiny models gain nothing from a GPU or from a second thread.
os.environ.setdefault("ACCELERATE_USE_CPU", "true")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
# oneDNN compiles a kernel for each shape of product, which takes longer than a tiny product does. It keeps only 1,024.
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "16384"

_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
# The workers share the cores. With more threads than cores, torch is several times slower.
_REFERENCE_THREADS = max(1, os.cpu_count() // _WORKERS)


def pytest_addoption(parser):
    parser.addoption("--reference", action="store_true", help="also run the tests that need Hub models or real data")


def _is_reference(item):
    return item.get_closest_marker("reference") is not None


def _minutes(item):
    return item.get_closest_marker("reference").kwargs.get("minutes", 0.5)


def pytest_collection_modifyitems(config, items):
    reference_tests = [item for item in items if _is_reference(item)]
    if not config.getoption("--reference") and not os.environ.get("CI"):
        for item in reference_tests:
            item.add_marker(pytest.mark.skip(reason="needs Hub models or the reference data: pass --reference"))
        return
    # Each worker begins with an equal stretch of the list. The long tests open those, and so start at once.
    reference_tests.sort(key=_minutes, reverse=True)
    stretch = len(items) // _WORKERS
    items[:] = [item for item in items if not _is_reference(item)]
    for worker in range(_WORKERS):
        start = worker * stretch
        items[start:start] = reference_tests[worker::_WORKERS]


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _short_garbage_collections():
    """Each job collects garbage several times, and need not walk through what earlier tests and imports have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _session_cache(build_once):
    """All workers share one cache, which starts empty. A test that needs an empty one sets DETOX_CACHE itself."""
    os.environ["DETOX_CACHE"] = str(build_once("cache", lambda folder: None))


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    from tests import shortcuts

    shortcuts.install()


@pytest.fixture(autouse=True)
def _charts(request, monkeypatch):
    """Render a report's charts only in tests/reporting/, and in the tests that are marked `charts`."""
    if request.node.get_closest_marker("charts") or request.path.parent.name == "reporting":
        monkeypatch.setenv("TESTS_DRAW_CHARTS", "1")


@pytest.fixture(scope="session", autouse=True)
def _real_back_end():
    from detox.judges import loading
    from tests import tiny

    real = loading._back_end
    tiny.use_stand_in()
    return real


@pytest.fixture(autouse=True)
def _real_judges(request, monkeypatch, _real_back_end):
    if _is_reference(request.node):
        monkeypatch.setattr("detox.judges.loading._back_end", _real_back_end)


@pytest.fixture(autouse=True)
def _threads(request, monkeypatch):
    import torch

    threads = _REFERENCE_THREADS if _is_reference(request.node) else 1
    torch.set_num_threads(threads)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    monkeypatch.setenv("MKL_NUM_THREADS", str(threads))


@pytest.fixture(autouse=True)
def _same_draws():
    """Without this, a test's random tensors would depend on which tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference_data():
    folder = Path(os.environ.get("DETOX_REFERENCE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no reference data in {folder}: set DETOX_REFERENCE_DATA")
    return folder


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """`build_once(name, build)` returns a folder that all workers share, after the first has called `build(folder)`.

    A test that wants to change a shared model or run must copy it first.
    """
    root = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        root = root.parent

    def call(name, build):
        folder = root / f"shared-{name}"
        done = root / f"shared-{name}.done"
        with FileLock(root / f"shared-{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # Another worker may have failed halfway.
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return call


@pytest.fixture(scope="session")
def gpt2(build_once):
    from tests import tiny

    return str(build_once("gpt2", tiny.save_model))


@pytest.fixture(scope="session")
def chatty(build_once):
    from tests import tiny

    return str(build_once("chat", tiny.save_chat_model))


@pytest.fixture(scope="session")
def perturbers(tmp_path_factory):
    from tests import tiny

    return tiny.save_perturbers(tmp_path_factory.mktemp("perturbers"))


@pytest.fixture(scope="session")
def world(build_once, gpt2):
    """The folder of a tiny recipe and its data."""
    from tests import tiny

    return build_once("world", lambda folder: tiny.write_world(folder, gpt2))


@pytest.fixture(scope="session")
def finished(build_once, world):
    """The folder of one whole run of that recipe, with its charts."""
    import detox

    def build(folder):
        with mock.patch.dict(os.environ, TESTS_DRAW_CHARTS="1"):
            detox.run(detox.load_recipe(world / "recipe.yaml", {"output": str(folder / "first")}))

    return build_once("runs", build) / "first"


@pytest.fixture
def cli(capsys):
    """Run `detox-lm` in this process."""
    from detox.cli.app import main

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def launch():
    """Run a script as `accelerate launch` would on the CPU, in one process or in several. It must succeed."""

    def call(*arguments, processes=1):
        done = run_forked(*arguments, processes=processes)
        assert done.returncode == 0, done.stderr[-4000:]
        return done

    return call
