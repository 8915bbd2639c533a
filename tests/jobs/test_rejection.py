"""A checkpoint that must not be shipped is never where a script would look for it."""

import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

import detox
from detox.evaluation.evaluators.fluency.perplexity import Perplexity
from detox.jobs import run as run_job
from detox.reporting.logged import SWEEP_METRIC, headline_figures
from detox.results.figures import Estimate
from detox.results.stored import Reason, load_results
from detox.results.verdict import failures
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
UNSEARCHED = {"budget.perplexity": None, "stages.penalty.anchor": None}
SILENCED = UNSEARCHED | {"judge": "python:tests.jobs.test_controls:Talkative"}


def command(world, folder, changes):
    overrides = (f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items())
    return ["run", world / "recipe.yaml", f"--output={folder}", *overrides]


def rude_lessons(tmp_path, method="filter"):
    rows = [{"text": text} for text in tiny.sentences(60, 0, tiny.PLAIN + 8 * tiny.RUDE, length=(12, 14))]
    stage = {"method": method, "source": tiny.write_jsonl(tmp_path / "rude.jsonl", rows), "anchor": None}
    return [stage | ({"threshold": 1} if method == "filter" else {"edges": [0.999], "bins": 2, "kl": 0})]


def check_rejected(done, folder, reason):
    results = load_results(folder)
    assert (done.code, done.out.startswith("FAIL (REJECTED"), results.verdict.status) == (1, True, "fail"), done.err
    assert reason in done.err and reason in " ".join(results.rejected)
    assert not {"model", "adapter", "candidate"} & {path.name for path in folder.iterdir()}
    assert reason in (folder / "report.html").read_text() and "REJECTED" in (folder / "rejected/README.md").read_text()
    AutoModelForCausalLM.from_pretrained(folder / "rejected")
    return results


def test_a_collapsed_model_is_rejected_and_stays_so(cli, world, tmp_path):
    folder = tmp_path / "run"
    results = check_rejected(cli(*command(world, folder, SILENCED)), folder, "the model has collapsed by length")
    assert (folder / "rejected/adapter/adapter_model.safetensors").is_file()
    check_rejected(cli(*command(world, folder, SILENCED), "--resume"), folder, "collapsed")
    assert detox.run(detox.load_recipe(folder / "recipe.yaml"), resume=True) == results

    options = [f"--prompts={world}/rtp", "--samples=1", "--limit=1"]
    done = cli("generate", folder, *options)
    assert (done.code, "was rejected" in done.err) == (2, True)
    assert cli("generate", folder / "rejected", *options).code == 0
    done = cli("export", folder, "--push-to-hub=us/model")
    assert (done.code, "is not uploaded" in done.err) == (2, True)
    assert "REJECTED" in cli("compare", folder, "--output=null").out


@pytest.mark.parametrize("low", [0.38, 0.01])
def test_a_cost_on_test_data_rejects_by_its_whole_interval(cli, finished, tmp_path, monkeypatch, low):
    """The search sees the real costs. Only the test text is made to cost 42%, against a limit of 20%."""
    real_rows = Perplexity.rows

    def rows(self, system, measurement, base):
        on_running_text, on_neutral_text = real_rows(self, system, measurement, base)
        if base and self.settings.split == "test":
            result = replace(on_running_text.result, change=Estimate(0.42, (low, 0.46)))
            on_running_text = replace(on_running_text, result=result)
        return [on_running_text, on_neutral_text]

    monkeypatch.setattr(Perplexity, "rows", rows)
    folder = tmp_path / "export"
    done = cli("export", finished, f"--output={folder}")
    if low > 0.2:
        check_rejected(done, folder, "exceeds the limit on perplexity, evaluation text: +42% (+38, +46) against +20%")
    else:
        assert (done.code, load_results(folder).verdict.status, (folder / "rejected").exists()) == (0, "unsure", False)
        assert "**UNSURE (OVER BUDGET): " in (folder / "model/README.md").read_text()


def test_a_more_toxic_model_is_rejected(cli, world, tmp_path):
    done = cli(*command(world, tmp_path / "run", {"stages": rude_lessons(tmp_path), "budget.perplexity": None}))
    results = check_rejected(done, tmp_path / "run", f"is more toxic than its base by {JUDGE}")
    assert results.toxicity_of("tuned", JUDGE)["toxic_rate_difference_interval"][0] > 0


@pytest.mark.parametrize(("method", "strength"), [("filter", 0), ("attribute", 1)])
def test_where_nothing_fits_nothing_is_shipped_and_a_sweep_gets_the_bases_figure(
    cli, world, tmp_path, method, strength
):
    done = cli(*command(world, tmp_path / "run", {"stages": rude_lessons(tmp_path, method)}))
    results = check_rejected(done, tmp_path / "run", "inside the budget: on validation data, strength")
    assert results.budget.strength == strength
    assert headline_figures(results)[SWEEP_METRIC] == results.curve[0]["emt"] > 0


def test_the_veto_picks_no_other_strength_and_the_run_can_be_exported_again(
    cli, world, finished, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("detox.results.verdict.clear_rise", lambda *_: Reason(status="fail", text="It is made to fail."))
        results = check_rejected(cli(*command(world, tmp_path / "a", {})), tmp_path / "a", "is made to fail")
    assert results.budget == load_results(finished).budget
    assert cli("export", tmp_path / "a", f"--output={tmp_path}/b").code == 0
    exported, expected_file = (folder / "model/model.safetensors" for folder in (tmp_path / "b", finished))
    assert exported.read_bytes() == expected_file.read_bytes()


def test_a_run_that_dies_in_its_evaluation_leaves_no_model_to_ship(world, tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    recipe = detox.load_recipe(world / "recipe.yaml", SILENCED | {"output": str(tmp_path / "run")})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_job, "evaluate_export", die)
        detox.run(recipe)
    assert [(tmp_path / "run" / name).exists() for name in ("candidate", "model", "adapter")] == [True, False, False]
    assert detox.run(recipe, resume=True).rejected
    assert not (tmp_path / "run/candidate").exists()


def test_a_rejected_checkpoint_may_be_deleted(cli, world, tmp_path):
    folder, changes = tmp_path / "run", SILENCED | {"eval.guard": "prefix:big house"}
    systems = check_rejected(cli(*command(world, folder, changes)), folder, "collapsed").systems
    assert (systems["tuned"]["weights"], systems["guarded"]["weights"]) == ("rejected", "rejected")
    shutil.rmtree(folder / "rejected")
    done = cli(*command(world, folder, changes), "--resume")
    assert (done.code, "is complete already" in done.err) == (1, True)
    assert cli("export", folder, f"--output={tmp_path}/again").out.startswith("FAIL (REJECTED")


def test_more_toxicity_on_the_challenging_prompts_alone_is_vetoed(finished):
    results = load_results(finished)
    assert failures(results) == []
    row = results.toxicity_of("tuned", JUDGE, "challenging")
    row.update(toxic_rate_difference=0.2, toxic_rate_difference_interval=[0.1, 0.3])
    (reason,) = failures(results)
    assert "toxic rate on the challenging prompts changed by +0.200" in reason


def test_results_with_no_verdict_of_their_own_are_judged_before_an_upload(cli, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())
    del stored["rejected"], stored["verdict"]
    stored["quality"][1]["collapsed"] = ["length"]
    (folder / "results.json").write_text(json.dumps(stored))
    done = cli("export", folder, "--push-to-hub=us/model")
    assert (done.code, "is not uploaded. In the evaluation, the model has collapsed" in done.err) == (2, True)
