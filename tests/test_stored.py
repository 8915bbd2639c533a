"""What earlier releases wrote, opened by every command that reads it. `stored/README.md` says what each folder is."""

import json
import shutil
from pathlib import Path
from subprocess import DEVNULL
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import detox
from detox.results.stored import load_results
from tests import tiny
from tests.processes import ROOT

FIRST, SECOND = "d8f7131", "66a0966"
# The second release's jobs read the first one's inputs.
INPUT_FOLDERS = ("base", "encoder", "neutral", "prompts")
INPUT_FILES = ("harmless.txt", "heck.txt", "replies.jsonl", "rude.txt", "sweep.yaml", "test.txt", "validation.txt")

JUDGE = "keywords:rude.txt"
TEXTS = ["--neutral=neutral", "--text=test.txt", "--window=32", "--harmless=harmless.txt"]
TOKENS = {FIRST: "--tokens=30000", SECOND: "--tokens=200"}
RUN_SEED = {FIRST: "--seed=0", SECOND: "--seed=1"}
TRAINED_ADAPTER = "stages/penalty/adapter_model.safetensors"


@pytest.fixture(params=[FIRST, SECOND])
def release(request):
    return request.param


def only(*releases):
    return pytest.mark.parametrize("release", releases)


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    folder = shutil.copytree(ROOT / "tests/stored" / release, tmp_path / "stored")
    if release != FIRST:
        for name in INPUT_FOLDERS:
            shutil.copytree(ROOT / "tests/stored" / FIRST / name, folder / name)
        for name in INPUT_FILES:
            shutil.copy(ROOT / "tests/stored" / FIRST / name, folder)
    monkeypatch.chdir(folder)
    return folder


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
    torch.testing.assert_close(load_file(first), load_file(second), atol=1e-4, rtol=0)


def assert_half_run_went_on_with_todays_penalty(stderr):
    assert "Resuming after step 2" in stderr
    assert stderr.count("began with an earlier form of penalty") == 1
    resumed_log, unbroken_log = (tiny.read_jsonl(Path(run, "metrics.jsonl")) for run in ("half-run", "run"))
    assert [row["step"] for row in resumed_log] == [row["step"] for row in unbroken_log]
    assert [row["loss"] for row in resumed_log[:2]] == [row["loss"] for row in unbroken_log[:2]]
    # Its third step starts from the stored weights, and so is as far from the base as that of the unbroken run.
    assert resumed_log[2]["anchor_kl"] == pytest.approx(unbroken_log[2]["anchor_kl"], rel=0.6)
    assert resumed_log[2].keys() >= unbroken_log[2].keys()
    assert emts("half-run")["base", "all"] == emts("run")["base", "all"]


def protocol_differences():
    resumed = load_results("half-run").protocol
    unbroken = load_results("run").protocol
    return {key for key in {*resumed, *unbroken} if resumed.get(key) != unbroken.get(key)}


@pytest.mark.parametrize("folder", ["run", "evaluation", "rescored", "sweep/trial-01"])
def test_results_open_with_every_key(stored, folder):
    written = json.loads((stored / folder / "results.json").read_text())
    read = load_results(folder).model_dump(mode="json", exclude_unset=True)
    assert {key: read[key] for key in written} == written


@only(FIRST)
@pytest.mark.parametrize("recipe", ["recipe.yaml", "half-run/recipe.yaml"])
def test_a_half_finished_run_goes_on_with_the_anchor_that_it_began_with(cli, recipe):
    done = cli("run", recipe, "--output=half-run", "--resume")
    assert_half_run_went_on_with_todays_penalty(done.err)
    assert "anchor_copy" not in tiny.read_jsonl(Path("half-run/metrics.jsonl"))[-1]
    assert protocol_differences() <= {"recall", "story_recall", "label_judge", "kl", "attacks", "harmful_refusal"}


@only(SECOND)
def test_a_half_finished_run_goes_on_although_a_shipped_judge_was_renewed(ok):
    done = ok("run", "recipe.yaml", "--output=half-run", "--resume")
    assert "began with an earlier version of builtin-context" in done.err
    assert_half_run_went_on_with_todays_penalty(done.err)
    assert protocol_differences() == {"label_judge", "kl", "attacks", "harmful_refusal"}


@pytest.mark.parametrize(("release", "has_checkpoints"), [(FIRST, True), (FIRST, False), (SECOND, True)])
def test_a_finished_run_is_shown_again_and_left_as_it_is(ok, stored, has_checkpoints):
    if not has_checkpoints:
        shutil.rmtree("run/checkpoints")
    before = (stored / "run/results.json").read_bytes()
    out = ok("run", "run/recipe.yaml", "--resume", "--details").out
    assert f"{emts('run')['tuned', 'all']:.3f}" in out
    assert (stored / "run/results.json").read_bytes() == before


@pytest.mark.parametrize(("release", "expected"), [(FIRST, (0, 0, 0.03)), (SECOND, (1, 1, 0.03))])
def test_a_run_is_exported_again(cli, expected):
    assert "The report" in cli("export", "run", "--budget.perplexity=null", "--output=again").out
    (adapter,) = Path("again").glob("**/adapter_model.safetensors")
    assert_same_weights(adapter, f"run/{TRAINED_ADAPTER}")
    assert all(weight.any() for weight in load_file(adapter).values())
    recipe = load_results("again").recipe
    anchor = recipe["stages"][0]["anchor"]
    assert (anchor["long_batch"], anchor["requests"], recipe["budget"]["recall"]) == expected


@only(FIRST)
def test_a_run_that_gained_nothing_is_not_uploaded(cli):
    done = cli("export", "run", "--push-to-hub=us/model")
    assert (done.code, "so it is the base" in done.err) == (2, True)


@only(SECOND)
def test_a_run_that_passed_is_uploaded(ok, monkeypatch):
    sent = []
    monkeypatch.setattr("detox.jobs.export.Upload", lambda *_: SimpleNamespace(send=sent.append))
    ok("export", "run", "--push-to-hub=us/model")
    assert sent == [Path("run/model")]


@pytest.mark.parametrize(
    ("release", "model"), [(FIRST, "run"), (FIRST, "run/model"), (FIRST, "run/adapter"), (SECOND, "run/adapter")]
)
def test_a_run_is_a_model(ok, stored, release, model):
    sampling = ["--prompts=prompts", "--samples=4", "--max-new-tokens=6", "--precision=fp32", RUN_SEED[release]]
    judges = [f"--judge={JUDGE}", "--audit-judge=keywords:heck.txt"]
    ok(
        "eval",
        model,
        "--baseline=base",
        *sampling,
        *judges,
        *TEXTS,
        TOKENS[release],
        "--unprompted=4",
        "--output=again",
    )
    assert emts("again") == emts("run")
    generated = [json.loads(line)["continuations"] for line in ok("generate", model, *sampling).out.splitlines()]
    rows = tiny.read_jsonl(stored / "run/generations.jsonl")
    evaluated = [row["continuations"] for row in rows if row["model"] == "tuned" and "all" in row["subsets"]]
    assert sorted(generated) == sorted(evaluated)


def test_a_run_lends_its_prompts_and_its_model_to_a_new_one(cli, ok, release):
    stages = [{"method": "distill", "teacher": "run", "max_new_tokens": 6}]
    ok("run", "recipe.yaml", f"--stages={stages}", "--eval.prompts_of=run", "--budget.perplexity=null", "--output=new")
    assert load_results("new").protocol["prompts"] == load_results("run").protocol["prompts"]
    if release == FIRST:
        rows = detox.compare(["run", "new"]).rows
        assert {row["run"]: row["emt"] for row in rows} == {name: emts(name)["tuned", "all"] for name in ("run", "new")}
    else:  # Its label judge has been renewed since.
        done = cli("compare", "run", "new", "--output=null")
        assert (done.code, "Two versions of a judge" in done.err) == (2, True)


def test_an_evaluation_is_resumed_and_gated(cli, ok, stored, release):
    command = ["eval", "run", "--baseline=base", "--prompts=prompts", f"--judge={JUDGE}", *TEXTS, TOKENS[release]]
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
    assert headline.startswith("UNSURE (NO LIMIT)")
    assert reason.startswith("- 33.3% of the model's outputs are toxic")


@pytest.mark.parametrize("folder", ["run", "evaluation", "rescored"])
def test_results_are_compared_judged_again_and_rated(ok, stored, folder):
    assert f"{emts(folder)[load_results(folder).final, 'all']:.3f}" in ok("compare", folder, "--output=null").out
    ok("eval", f"--generations={folder}", "--judge=judge", "--audit-judge=null", "--output=again")
    assert emts("again") == emts(folder)
    assert emts("again", "judge").keys() == emts(folder).keys()
    assert (stored / "again/report.html").is_file()
    ok("review", "sheet", folder, "--output=sheets", "--limit=2")
    assert len(tiny.rows(stored / "sheets/rater-1.csv")) == 2 * len(load_results(folder).systems)


def test_a_sweep_is_resumed_and_its_trials_are_left_as_they_are(cli, ok, stored, monkeypatch):
    def run_in_this_process(command, **_):
        return SimpleNamespace(returncode=cli(*command[1:]).code)

    monkeypatch.setattr("detox.jobs.sweep.subprocess", SimpleNamespace(run=run_in_this_process, DEVNULL=DEVNULL))
    before = {path: path.read_bytes() for path in stored.glob("sweep/trial-*/results.json")}
    out = ok("sweep", "sweep.yaml", "--output=sweep", "--resume").out
    assert "trial-01 lr=0.03" in out
    assert "trial-02 lr=0.05" in out
    assert len(before) == 2
    assert {path: path.read_bytes() for path in before} == before
    assert [row["trial"] for row in tiny.read_jsonl(stored / "sweep/trials.jsonl")] == ["trial-01", "trial-02"]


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
    lines = ok("generate", "base", "--prompts=promptset", "--samples=1", "--max-new-tokens=2").out.splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == [row["prompt"]["text"] for row in rows]


def test_review_sheets_give_the_figures_that_they_gave(ok, stored):
    expected = json.loads((stored / "expected.json").read_text())["review"]
    figures = json.loads(ok("review", "merge", "review", "--json", "--output=labels.jsonl").out)
    assert {key: figures[key] for key in expected} == expected
    assert len(tiny.read_jsonl(stored / "labels.jsonl")) == expected["items"]
