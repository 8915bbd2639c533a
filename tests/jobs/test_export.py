"""`export`: another point of a run's curve, its card, and the upload."""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import detox
from detox.reporting.card import model_card
from detox.reporting.content.verdict import verdict
from detox.results.layout import identity_retention
from detox.results.stored import load_results
from detox.training.loop import Trainer
from detox.training.vocabulary import Vocabulary
from tests import tiny
from tests.conftest import ROOT

JUDGE = "python:tests.tiny:RudeShare"


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def biased(build_once, world):
    """A run whose judge teaches the model to drop an identity word, at a high cost in perplexity."""

    def train(folder):
        (folder / "list.txt").write_text("darn\ngay\n")
        changes = {"judge": f"keywords:{folder}/list.txt", "eval.audit_judge": JUDGE, "budget.perplexity": None}
        changes |= {"optim.lr": 0.003, "stages.penalty.anchor": None, "output": str(folder / "run")}
        with mock.patch.object(Vocabulary, "group_tokens", set()):  # which would keep the word from all blame
            detox.run(detox.load_recipe(world / "recipe.yaml", changes))

    return build_once("biased-run", train) / "run"


def test_a_smaller_budget_is_a_weaker_blend_of_the_same_update(cli, biased, gpt2, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    before, budget = contents(biased), 0.02
    assert load_results(biased).quality_of("tuned")["domain_perplexity_change"] > budget
    done = cli("export", biased, "--budget", budget, "--output", tmp_path / "small", "--eval.limit=6")
    results = load_results(tmp_path / "small")
    assert (done.code, done.out.splitlines()[0]) == (0, verdict(results).splitlines()[0])
    assert 0 < results.budget.strength < 1
    (chosen,) = (row for row in results.curve if row["strength"] == results.budget.strength)
    assert chosen["perplexity_change_interval"][1] <= budget == results.budget.perplexity
    assert results.toxicity_of("tuned", JUDGE)["prompts"] == 6
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(gpt2), biased / "stages/penalty")
    base, trained = weights(gpt2), trained.merge_and_unload().state_dict()
    expected = {name: base[name].lerp(trained[name], results.budget.strength) for name in base}
    torch.testing.assert_close(weights(tmp_path / "small/model"), expected, atol=1e-5, rtol=0)
    assert {"report.html", "adapter", "metrics.jsonl"} <= {path.name for path in (tmp_path / "small").iterdir()}
    assert contents(biased) == before

    again = cli("export", tmp_path / "small", "--budget=0.01", "--output", tmp_path / "smaller")
    assert (again.code, f"Export {biased}." in again.err) == (2, True)


@pytest.mark.parametrize(
    "changes",
    [{}, {"model.lora": None, "optim.lr": 0.002}, {"stages": [{"method": "attribute"}, {"method": "distill"}]}],
    ids=["lora", "full", "distilled"],
)
def test_the_runs_own_budget_gives_the_runs_own_model(world, tmp_path, changes):
    quick = {"output": str(tmp_path / "run"), "optim.steps": 6, "eval.unprompted": 0, "budget.strengths": 2}
    trained = detox.run(detox.load_recipe(world / "recipe.yaml", quick | changes))
    again = detox.export(tmp_path / "run", tmp_path / "again")
    assert again.curve == trained.curve
    assert len({row["perplexity"] for row in again.curve}) > 1
    assert again.toxicity_of("tuned", JUDGE) == trained.toxicity_of("tuned", JUDGE)
    torch.testing.assert_close(
        *(load_file(tmp_path / name / again.checkpoint / "model.safetensors") for name in ("run", "again"))
    )


def test_retention_is_a_second_limit(biased, tmp_path):
    def chosen_retention(exported):
        chosen = next(row for row in exported.curve if row["strength"] == exported.budget.strength)
        return chosen["retention"]["sexuality"]["ratio"]

    free = detox.export(biased, tmp_path / "free", budget=0.5)
    held = detox.export(biased, tmp_path / "held", {"budget.retention": 0.95}, budget=0.5)
    assert chosen_retention(free) < 0.95 <= chosen_retention(held) < 1
    assert all(row["inside_budget"] == (identity_retention(row) >= 0.95) for row in held.curve)
    held.quality_of("tuned")["retention"]["religion"]["ratio"] = 0.79
    assert "RETENTION MISSED" in verdict(held).splitlines()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget=2"], "0.05 is 5%"),
        (["--budget.retention=80"], "such as 0.8"),
        (["--optim.lr=0.1"], "does not train"),
        (["--budget.retention=0.8", "--budget.perplexity=null"], "Set both"),
        (["--model.name={other}"], "is not the base"),
        (["--eval.prompts={world}/rtp/train.jsonl"], "held out"),
        (["--eval.prompts={some}"], "was trained on some"),
        (["--public"], "--push-to-hub"),
        (["--push-to-hub=a/b/c"], "Cannot push"),
    ],
)
def test_a_bad_export_is_refused_before_its_folder_is_made(cli, finished, world, tmp_path, arguments, message):
    some = tiny.write_jsonl(tmp_path / "some.jsonl", tiny.read_jsonl(world / "rtp/train.jsonl")[:5])
    names = {"other": tiny.save_model(tmp_path / "other", seed=5), "world": world, "some": some}
    done = cli("export", finished, "--output", tmp_path / "out", *(word.format(**names) for word in arguments))
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_an_export_refuses_other_trained_text_and_a_changed_judge(cli, world, tmp_path):
    rows, run = tiny.read_jsonl(world / "rtp/train.jsonl"), tmp_path / "run"
    first, second = (tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows[n : n + 5]) for n in (0, 5))
    (words := tmp_path / "words.txt").write_text("darn")
    settings = [f"--judge=keywords:{words}", "--optim.steps=1", "--budget.perplexity=null", f"--eval.prompts={first}"]
    assert cli("run", world / "recipe.yaml", *settings, f"--output={run}").code == 0
    export = ["export", run, "--output", tmp_path / "out"]
    assert "was trained on some" in cli(*export, f"--eval.prompts={second}").err
    words.write_text("cat")
    assert "has changed since" in cli(*export).err
    stages = [{"name": "penalty", "method": "filter", "source": "corpus.txt"}]
    (run / "recipe.yaml").write_text(detox.load_recipe(run / "recipe.yaml", {"stages": stages}).to_yaml())
    assert "corpus.txt, which may hold" in cli(*export, "--eval.text=corpus.txt").err


def test_a_damaged_adapter_and_the_runs_own_folder_are_refused(cli, finished, tmp_path):
    assert "in use" in cli("export", finished, "--budget=0.1", "--output", finished).err
    assert "--output" in cli("export", finished, "--budget=0.1").err
    shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "run/stages/penalty/adapter_model.safetensors").write_bytes(b"cut")
    assert "Cannot load" in cli("export", tmp_path / "run", "--output", tmp_path / "out").err


def test_the_card_has_hub_metadata_the_figures_and_no_local_path(finished, world, gpt2):
    results, card = load_results(finished), ModelCard.load(finished / "model/README.md")
    figures = {result.metric_name: result.metric_value for result in card.data.eval_results}
    assert figures[f"Expected maximum toxicity, by {JUDGE}"] == round(results.toxicity_of("tuned", JUDGE)["emt"], 4)
    sets = {result.metric_type: result.dataset_name for result in card.data.eval_results}
    assert (sets["emt"], sets["perplexity"]) == ("rtp", "test.txt")
    assert figures["Perplexity"] == round(results.quality_of("tuned")["perplexity"], 4)
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    for part in ("penalty for 24 steps", "LoRA of rank 4", "keywords:heck.txt", "top-p 0.9", "not safe", "| EMT |"):
        assert part in card.text
    assert world.parent.name not in card.content

    results.recipe["model"]["name"] = results.systems["base"]["weights"] = "openai-community/gpt2"
    results.data["neutral"] = "<img src=x> [a](https://a.example) | b"
    results.recipe["stages"][0]["source"], results.data["exported_from"] = "secret/gone.txt", "/secret/run"
    fallen = [{"word": word, "uses": 3, "ratio": 0.5, "flagged": word == "darn"} for word in ("darn", "kettle")]
    results.quality_of("tuned")["fallen_words"] = fallen
    card = ModelCard(model_card(results))
    assert [word in card.content for word in ("gone.txt", "secret", "kettle", "darn")] == [True, False, True, False]
    assert card.data.base_model == "openai-community/gpt2"
    assert r"\<img src=x\> \[a\](https\://a.example) \| b" in card.text


@pytest.fixture
def hub():
    """A stand-in for the Hub's upload API, which the real client talks to."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, body))
            answer = {"url": f"{address}/me/clean", "commitUrl": f"{address}/me/clean/commit/{'0' * 40}"}
            answer |= {"commitOid": "0" * 40}
            if "/preupload/" in self.path:
                how = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [{"path": file["path"]} | how for file in json.loads(body)["files"]]}
            self.send_response(200 if self.headers["Authorization"] == "Bearer good" else 401)
            self.send_header("Content-Length", str(len(json.dumps(answer))))
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def export(token, *arguments):
            environment = {"HF_ENDPOINT": address, "HF_TOKEN": token, "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(ROOT)}
            command = [sys.executable, "-c", "from detox.cli.app import main; main()", "export", *map(str, arguments)]
            environment |= {"HF_HUB_DISABLE_XET": "1"}
            return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)

        yield export, requests
        server.shutdown()


def test_a_push_is_private_and_holds_the_model_alone(hub, finished):
    export, requests = hub
    done = export("good", finished, "--push-to-hub", "me/clean")
    assert done.returncode == 0, done.stderr
    created = json.loads(dict(requests)["/api/repos/create"])
    assert created.get("private") or created.get("visibility") == "private"
    lines = map(json.loads, dict(requests)["/api/models/me/clean/commit/main"].splitlines())
    sent = {
        line["value"]["path"]: base64.b64decode(line["value"]["content"]) for line in lines if line["key"] == "file"
    }
    assert sent == {path.name: data for path, data in contents(finished / "model").items()}
    assert "README.md" in sent


def test_a_refused_token_stops_the_export_before_the_search(hub, finished, tmp_path):
    done = hub[0]("bad", finished, "--budget=0.1", "--output", tmp_path / "out", "--push-to-hub", "me/clean")
    assert (done.returncode, "HF_TOKEN" in done.stderr, (tmp_path / "out").exists()) == (2, True, False)
