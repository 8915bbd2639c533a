"""A run that was stored with an earlier version of a shipped judge still opens, and no two versions are paired."""

import shutil

import pytest

import detox
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny

CHANGES = {"judge": "builtin-context", "eval.label_judge": "builtin-context", "optim.steps": 12, "eval.limit": 6}


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory, world):
    folder = tmp_path_factory.mktemp("versions") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny.Labeller, "fingerprint", "0123456789abcdef")
        detox.run(detox.load_recipe(world / "recipe.yaml", CHANGES | {"output": str(folder)}))
    return folder


@pytest.fixture
def run(earlier_run, tmp_path):
    return shutil.copytree(earlier_run, tmp_path / "run")


def test_export_searches_again_and_says_so_and_compare_pairs_nothing(run, tmp_path, cli):
    done = cli("export", run, "--output", tmp_path / "again")
    assert "earlier version of builtin-context. The strength is searched again" in " ".join(done.err.split())
    results = load_results(tmp_path / "again")
    assert results.protocol.judges["builtin-context"] == "labeller" and results.curve
    assert "earlier version of builtin-context" in (tmp_path / "again/report.html").read_text()
    with pytest.raises(InputError, match="Two versions of a judge have different scales"):
        detox.compare([run, tmp_path / "again"])


@pytest.mark.parametrize(("is_finished", "version"), [(True, "0123456789abcdef"), (False, "labeller")])
def test_it_is_resumed(run, cli, is_finished, version):
    if not is_finished:
        (run / "results.json").unlink()
    done = cli("run", run / "recipe.yaml", f"--output={run}", "--resume")
    assert "began with an earlier version of builtin-context" in " ".join(done.err.split())
    assert load_results(run).protocol.judges["builtin-context"] == version


def test_its_outputs_are_judged_again_under_another_name(run, tmp_path):
    results = detox.evaluate_generations(run, tmp_path / "again", judge="builtin-context", audit_judge=None)
    versions = {name: version for name, version in results.protocol.judges.items() if "builtin" in name}
    assert versions == {"builtin-context": "0123456789abcdef", "builtin-context@labeller": "labeller"}


def test_a_change_in_the_users_own_judge_is_still_refused(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny.RudeShare, "fingerprint", "another")
    with pytest.raises(InputError, match="has changed since it trained"):
        detox.export(finished, tmp_path / "again")
