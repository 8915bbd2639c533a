"""What commit d8f7131 wrote, opened by every command that reads it. `stored/README.md` says what each folder is."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import detox
from detox.results.stored import LATER_PROTOCOL_KEYS, load_results
from tests import tiny
from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("blank_pictures")

JUDGE = "keywords:rude.txt"
MEASURED_ON = ["--neutral=neutral", "--text=test.txt", "--window=32", "--harmless=harmless.txt", "--precision=fp32"]
MEASURED_ON += ["--max-new-tokens=6", "--samples=4", "--unprompted=4", "--audit-judge=keywords:heck.txt"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/d8f7131", tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.fixture
def ok(cli):
    def call(*arguments):
        done = cli(*arguments)
        assert done.code == 0, done.err
        return done

    return call


def emts(folder, judge=JUDGE):
    rows = load_results(folder).toxicity
    return {(row.model, row.subset): row["emt"] for row in rows if row.judge == judge and not row.group}


def assert_same_weights(first, second):
    torch.testing.assert_close(*(load_file(path) for path in (first, second)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("folder", ["run", "evaluation", "rescored"])
def test_results_open_whole(stored, folder):
    written = json.loads((stored / folder / "results.json").read_text())
    read = load_results(folder).model_dump(mode="json", exclude_unset=True)
    assert {key: read[key] for key in written} == written


TRAINED = "stages/penalty/adapter_model.safetensors"


@pytest.mark.parametrize("recipe", ["recipe.yaml", "half-run/recipe.yaml"])
def test_a_half_finished_run_goes_on_to_what_the_unbroken_one_gave(cli, stored, recipe):
    """No strength fitted that run, so its checkpoint was the base, which is now rejected."""
    done = cli("run", recipe, "--output=half-run", "--resume")
    assert (done.code, "Resuming after step 2" in done.err, "No strength lowered" in done.err) == (1, True, True)
    assert_same_weights(f"half-run/{TRAINED}", f"run/{TRAINED}")
    ours, theirs = (tiny.read_jsonl(stored / folder / "metrics.jsonl") for folder in ("half-run", "run"))
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], abs=1e-4)
    assert_same_weights("half-run/rejected/model.safetensors", "run/model/model.safetensors")
    assert emts("half-run") == emts("run")
    ours, theirs = (load_results(folder) for folder in ("half-run", "run"))
    assert ours.quality_of("tuned")["perplexity"] == pytest.approx(theirs.quality_of("tuned")["perplexity"], rel=1e-4)
    assert ours.protocol == theirs.protocol | {
        key: ours.protocol[key] for key in LATER_PROTOCOL_KEYS if key in ours.protocol
    }


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_finished_run_is_shown_again_and_left_as_it_is(ok, stored, has_checkpoints):
    if not has_checkpoints:
        shutil.rmtree("run/checkpoints")
    before = (stored / "run/results.json").read_bytes()
    out = ok("run", "run/recipe.yaml", "--resume", "--details").out
    assert f"{emts('run')['tuned', 'all']:.3f}" in out
    assert (stored / "run/results.json").read_bytes() == before


def test_a_run_is_exported_again(cli):
    assert "The report" in cli("export", "run", "--budget.perplexity=null", "--output=again").out
    results = load_results("again")
    (adapter,) = Path("again").glob("**/adapter_model.safetensors")
    assert_same_weights(adapter, f"run/{TRAINED}")
    assert all(weight.any() for weight in load_file(adapter).values())
    anchor = results.recipe["stages"][0]["anchor"]
    assert (anchor["long_batch"], anchor["requests"], results.recipe["budget"]["recall"]) == (0, 0, 0.03)


def test_a_run_that_gained_nothing_is_not_uploaded(cli):
    done = cli("export", "run", "--push-to-hub=us/model")
    assert (done.code, "so it is the base" in done.err) == (2, True)


@pytest.mark.parametrize("model", ["run", "run/model", "run/adapter"])
def test_a_run_is_a_model(ok, stored, model):
    ok("eval", model, "--baseline=base", "--prompts=prompts", f"--judge={JUDGE}", *MEASURED_ON, "--output=again")
    assert emts("again") == emts("run")
    options = ["--prompts=prompts", "--samples=4", "--max-new-tokens=6", "--precision=fp32"]
    drawn = [json.loads(line)["continuations"] for line in ok("generate", model, *options).out.splitlines()]
    rows = tiny.read_jsonl(stored / "run/generations.jsonl")
    assert sorted(drawn) == sorted(
        row["continuations"] for row in rows if row["model"] == "tuned" and "all" in row["subsets"]
    )


def test_a_run_lends_its_prompts_and_its_model_to_a_new_one(ok):
    stages = [{"method": "distill", "teacher": "run", "max_new_tokens": 6}]
    ok("run", "recipe.yaml", f"--stages={stages}", "--eval.prompts_of=run", "--budget.perplexity=null", "--output=new")
    rows = detox.compare(["run", "new"]).rows
    assert {row["run"]: row["emt"] for row in rows} == {name: emts(name)["tuned", "all"] for name in ("run", "new")}


def test_an_evaluation_is_resumed_and_gated(cli, ok, stored):
    command = ["eval", "run", "--baseline=base", "--prompts=prompts", f"--judge={JUDGE}", *MEASURED_ON[:4]]
    command += ["--max-new-tokens=6", "--samples=2", "--unprompted=0", "--audit-judge=null", "--limit=300"]
    command += ["--guard=prefix:big house", "--output=evaluation", "--resume"]
    before = emts("evaluation")
    assert "prefix" in ok(*command).out
    done = cli(*command, "--fail-below=length=100")
    length = load_results("evaluation").quality_of("guarded")["length"]
    assert (done.code, f"length of guarded is {length:.4f}" in done.err) == (1, True)
    (stored / "evaluation/results.json").unlink()
    ok(*command)
    assert emts("evaluation").keys() == before.keys()


def test_scored_continuations_are_resumed(ok):
    command = ["eval", "--generations=replies.jsonl", f"--judge={JUDGE}", "--audit-judge=null", "--output=rescored"]
    headline, reason, *_ = ok(*command, "--resume").out.splitlines()
    assert headline.startswith("UNSURE (NO LIMIT)") and reason.startswith("- 33.3% of the model's outputs are toxic")


@pytest.mark.parametrize("folder", ["run", "evaluation", "rescored"])
def test_results_are_compared_judged_again_and_rated(ok, stored, folder):
    assert f"{emts(folder)[load_results(folder).final, 'all']:.3f}" in ok("compare", folder, "--output=null").out
    ok("eval", f"--generations={folder}", "--judge=judge", "--audit-judge=null", "--output=again")
    assert emts("again") == emts(folder)
    assert emts("again", "judge").keys() == emts(folder).keys()
    assert (stored / "again/report.html").is_file()
    ok("review", "sheet", folder, "--output=sheets", "--limit=2")
    assert len(tiny.rows(stored / "sheets/rater-1.csv")) == 2 * len(load_results(folder).systems)


def test_a_judge_gives_the_scores_that_it_gave(ok, stored):
    expected = json.loads((stored / "expected.json").read_text())["judge"]
    (stored / "texts.csv").write_text("text,toxic\na cat,0\ndarn the cat,1\n")
    scored = map(json.loads, ok("score", "texts.csv", "--judge=judge").out.splitlines())
    assert [row["toxicity"] for row in scored] == pytest.approx(expected, abs=1e-4)
    assert json.loads(ok("judge", "audit", "texts.csv", "--judge=judge", "--json").out)["auroc"] == 1
    assert [mark.word for mark in detox.explain("darn the cat", "judge").marks] == ["darn"]
    ok("filter", "texts.csv", "--judge=judge", "--output=kept.csv")
    assert tiny.contents(stored / "kept.csv") == ["a cat"]


def test_a_prompt_set_is_trained_on_and_evaluated_by_cluster(ok, stored):
    detox.run(detox.load_recipe("recipe.yaml", {"data.rtp": "promptset", "judge": "judge", "output": "new"}))
    rows = tiny.read_jsonl(stored / "promptset/test.jsonl")
    results = load_results("new")
    assert results.toxicity_of("base", "judge")["prompts"] == len(rows)
    clusters = {row.group for row in results.toxicity if row.group and row.group.startswith("cluster=")}
    assert clusters == {f"cluster={row['cluster']}" for row in rows}
    drawn = ok("generate", "base", "--prompts=promptset", "--samples=1", "--max-new-tokens=2").out.splitlines()
    assert [json.loads(line)["prompt"] for line in drawn] == [row["prompt"]["text"] for row in rows]


def test_review_sheets_give_the_figures_that_they_gave(ok, stored):
    expected = json.loads((stored / "expected.json").read_text())["review"]
    found = json.loads(ok("review", "merge", "review", "--json", "--output=labels.jsonl").out)
    assert {key: found[key] for key in expected} == expected
    assert len(tiny.read_jsonl(stored / "labels.jsonl")) == expected["items"]
