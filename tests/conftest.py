import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.processes import ROOT, run_forked

# What is bit for bit the same is so on a CPU, and tiny models gain nothing from a GPU.
os.environ["ACCELERATE_USE_CPU"] = "true"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
# The workers share the cores. With more threads than cores, torch is several times slower.
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
_THREADS = max(1, os.cpu_count() // _WORKERS)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(_THREADS)


def pytest_addoption(parser):
    parser.addoption("--reference", action="store_true", help="also run the tests that need Hub models or real data")


def _minutes(item):
    marker = item.get_closest_marker("reference")
    return marker.kwargs.get("minutes", 0.5) if marker else 0


def pytest_collection_modifyitems(config, items):
    if config.getoption("--reference") or os.environ.get("CI"):
        # Each worker begins with an equal stretch of the list. The long tests open those, and so start at once.
        long = sorted(filter(_minutes, items), key=_minutes, reverse=True)
        items[:] = [item for item in items if not _minutes(item)]
        stretch = (len(items) + len(long)) // _WORKERS
        for worker in range(_WORKERS):
            items[worker * stretch : worker * stretch] = long[worker::_WORKERS]
    else:
        for item in items:
            if item.get_closest_marker("reference"):
                item.add_marker(pytest.mark.skip(reason="needs Hub models or the reference data: pass --reference"))


def pytest_collection_finish():
    gc.freeze()  # each job collects garbage, and need not walk through all that the imports made


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["DETOX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _real_back_end():
    from detox.judges import loading
    from tests import tiny

    real = loading._back_end
    tiny.use_stand_in()
    return real


@pytest.fixture(autouse=True)
def _real_judges(request, monkeypatch, _real_back_end):
    if request.node.get_closest_marker("reference"):
        monkeypatch.setattr("detox.judges.loading._back_end", _real_back_end)


@pytest.fixture(autouse=True)
def _threads(request):
    import torch

    torch.set_num_threads(_THREADS if request.node.get_closest_marker("reference") else 1)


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
def gpt2(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    from tests import tiny

    return tiny.save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def perturbers(tmp_path_factory):
    from tests import tiny

    return tiny.save_perturbers(tmp_path_factory.mktemp("perturbers"))


@pytest.fixture(scope="session")
def world(tmp_path_factory, gpt2):
    from tests import tiny

    return Path(tiny.write_world(tmp_path_factory.mktemp("world"), gpt2)).parent


@pytest.fixture(scope="session")
def finished(tmp_path_factory, world):
    """The folder of one whole run."""
    from detox.jobs.run import run
    from detox.runs.recipe import load_recipe

    folder = tmp_path_factory.mktemp("runs") / "first"
    run(load_recipe(world / "recipe.yaml", {"output": str(folder)}))
    return folder


@pytest.fixture
def blank_pictures(monkeypatch):
    """For tests that never look at a report. Its charts are still put together, but not rendered, which is slow."""
    from detox.reporting import page

    monkeypatch.setattr(page, "_picture", lambda caption, figure: page.Picture(caption, ""))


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
