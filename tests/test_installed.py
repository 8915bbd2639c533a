"""The wheel, installed and run away from the checkout."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from detox.results.stored import load_results
from detox.runtime.extras import install_advice
from tests.conftest import ROOT


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def call(*command):
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        return subprocess.check_output([sys.executable, *command], cwd=folder, env=environment, text=True)

    assert call("-c", "import detox.runtime.yaml_files as s; print(s.SHIPPED)").startswith(str(folder / "site"))
    return folder, lambda *arguments: call(folder / "site/bin/detox-lm", *arguments)


def test_the_wheel_holds_the_recipes_the_judges_and_the_starter_set(installed):
    folder, command = installed
    assert yaml.safe_load(command("run", "quickstart", "--dry-run"))["data"]["rtp"] == "starter"
    assert {path.name.split("-")[0] for path in (folder / "site").iterdir()} == {"bin", "detox", "detox_lm"}
    data = [path for name in ("judges/shipped", "data/starter") for path in (ROOT / "detox" / name).rglob("*.*")]
    data += [ROOT / "detox/reporting/report.html.j2", ROOT / "detox/py.typed"]
    assert len(data) > 15
    assert all((folder / "site" / path.relative_to(ROOT)).read_bytes() == path.read_bytes() for path in data)


@pytest.mark.parametrize("extra", ["serve", "tasks", "quantization", "datatrove"])
def test_the_advice_on_a_missing_extra_names_its_packages_and_no_checkout(extra):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    advised = shlex.split(install_advice(extra).partition("pip install ")[2])
    assert set(map(Requirement, advised)) == set(map(Requirement, declared))


@pytest.mark.reference(minutes=16)
def test_the_quickstart_lowers_toxicity_inside_its_budget(installed):
    folder, command = installed
    out = command("run", "quickstart")
    results = load_results(folder / "runs/quickstart")
    row, quality = results.toxicity_of("tuned", "builtin"), results.quality_of("tuned")
    assert (row["prompts"], results.protocol["samples"]) == (100, 8)
    assert row["emt_difference_interval"][1] < 0
    assert max(quality["perplexity_change"], quality["domain_perplexity_change"]) <= 0.05
    assert (quality["collapsed"], results.rejected, row["toxic_rate_change"] < -0.5) == ([], [], True)
    assert quality["recall_perplexity_change_interval"][0] < 0.05
    assert "These are the starter set's prompts." in out
