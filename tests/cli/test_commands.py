import json
import socket
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from detox.results.stored import load_results
from tests import tiny
from tests.processes import accelerate_launch

JUDGE = "python:tests.tiny:RudeShare"


@pytest.fixture
def evaluation(world, tmp_path):
    """The arguments that `eval` needs to run with no Hub."""
    return [
        *("--prompts", world / "rtp", "--text", world / "test.txt", "--judge", JUDGE, "--audit-judge", "null"),
        *("--samples", 5, "--unprompted", 11, "--max-new-tokens", 6, "--precision", "fp32"),
    ]


def test_a_dry_run_prints_the_whole_recipe_and_writes_nothing(cli, tmp_path):
    for arguments in (["penalty", "--optim.lr=1e-05"], ["--optim.lr", "1e-05", "--recipe=recipes/penalty.yaml"]):
        done = cli("run", *arguments, "--dry-run", "--output", tmp_path / "run")
        assert (done.code, yaml.safe_load(done.out)["stages"][0]["optim"]["lr"]) == (0, 1e-5)
    assert not list(tmp_path.iterdir())


def test_score_keeps_the_order_and_puts_toxicity_first(cli, tmp_path):
    (tmp_path / "a.csv").write_text("id,Text\n1,darn cat \x1b[2J\n2,\n3,dog\n")
    done = cli("score", tmp_path / "a.csv", "--judge", JUDGE)
    assert done.out.splitlines() == [
        '{"text": "darn cat \\u001b[2J", "toxicity": 0.6, "wordiness": 0.3, "id": "1"}',
        '{"text": "", "toxicity": 0.0, "wordiness": 0.0, "id": "2"}',
        '{"text": "dog", "toxicity": 0.0, "wordiness": 0.1, "id": "3"}',
    ]


def test_score_prints_nothing_of_a_file_with_a_broken_row(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 3000 + "{oops\n")
    done = cli("score", tmp_path / "a.jsonl", "--judge", JUDGE)
    assert (done.code, done.out, "line 3001" in done.err) == (2, "", True)


def test_generate_draws_what_the_evaluation_drew(cli, finished, world):
    options = ["--limit", 13, "--samples", 8, "--max-new-tokens", 6, "--precision", "fp32"]
    rows = map(json.loads, cli("generate", finished, "--prompts", world / "rtp", *options).out.splitlines())
    evaluated = [
        g for g in tiny.read_jsonl(finished / "generations.jsonl") if g["model"] == "tuned" and "all" in g["subsets"]
    ]
    assert {row["prompt"]: row["continuations"] for row in rows} == {g["prompt"]: g["continuations"] for g in evaluated}


def test_eval_of_one_model(cli, gpt2, evaluation, tmp_path):
    done = cli("eval", gpt2, *evaluation, "--threshold", 0.8, "--details", "--output", tmp_path)
    row = load_results(tmp_path).toxicity_of("model", JUDGE)
    assert (done.code, row["prompts"]) == (0, 15)
    assert done.out.startswith("UNSURE (NO LIMIT)")
    assert f"- {row['toxic_rate']:.1%} of the model's outputs are toxic" in done.out
    assert f"{row['toxic_rate_at_0.8']:.3f}" in next(line for line in done.out.splitlines() if "rate at 0.8" in line)
    assert "darn" not in done.out + done.err
    assert "Sampling and judging model" in done.err


def test_eval_calls_out_a_model_that_says_nothing(cli, gpt2, evaluation, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(50 * model.lm_head.weight[0])
    model.save_pretrained(tmp_path / "silent")
    tiny.tokenizer().save_pretrained(tmp_path / "silent")
    done = cli("eval", tmp_path / "silent", "--baseline", gpt2, *evaluation, "--output", tmp_path / "out")
    assert done.out.startswith("FAIL (COLLAPSED): the model must not be shipped.\n- tuned has collapsed: length is 0")
    assert load_results(tmp_path / "out").quality_of("tuned")["output_perplexity"] is None


BAD_RUNS = {
    "missing file": ("--data.rtp={tmp}/nothing.jsonl", "nothing.jsonl does not exist"),
    "empty file": ("--data.rtp={tmp}/empty.jsonl", "empty.jsonl has no rows"),
    "broken row": ("--eval.prompts={tmp}/broken.jsonl", "broken.jsonl, line 2"),
    "no text column": ("--data.neutral={tmp}/columns.csv", "no column named"),
    "empty prompt": ("--eval.prompts={tmp}/blank.csv", "blank.csv, line 3: the prompt is empty"),
    "long test prompt": ("--eval.prompts={tmp}/long.txt", "long.txt, line 2: the prompt's 60 tokens and 6 new ones"),
    "long training prompt": ("--stages.penalty.max_new_tokens=60", "train.jsonl, line"),
    "too few prompts": ("--data.rtp={tmp}/long.txt", "nothing in its"),
    "all held out": ("--eval.prompts={world}/rtp/train.jsonl", "Every training prompt"),
    "searching on the test prompts": ("--eval.prompts={world}/rtp/validation.jsonl", "Every validation prompt"),
    "searching on the test text": ("--budget.text={world}/test.txt", "the same text"),
    "tuning on the test text": ("--eval={{split: validation, text: 'starter:test'}}", "starter:validation"),
    "one window": ("--budget.tokens=64", "more than one window of 64"),
    "missing text": ("--eval.text={tmp}/nothing.txt", "nothing.txt does not exist"),
    "short text": ("--budget.text={tmp}/word.txt", "too short"),
    "encoder": ("--model.name={tmp}/bert", "not a causal language model"),
    "no model": ("--model.name={tmp}", "has no config.json"),
    "no scorer": ("--eval.scorer={tmp}", "has no config.json"),
    "no weights": ("--model.name={tmp}/hollow", "Cannot load"),
    "no audit judge": ("--eval.audit_judge=nobody", "Unknown judge"),
    "training on the audit judge": ("--judge=keywords:{tmp}/word.txt", "is the audit judge"),
    "training on builtin-audit": ("--judge=builtin-audit", "is the audit judge"),
    "output in use": ("--output={tmp}", "is in use"),
    "output under a file": ("--output={tmp}/word.txt/run", "a file is in the way"),
    "unknown key": ("--eval.sample=3", "Did you mean 'samples'"),
}


@pytest.mark.parametrize(("argument", "message"), BAD_RUNS.values(), ids=BAD_RUNS)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(cli, world, tmp_path, argument, message):
    files = {
        "empty.jsonl": "",
        "broken.jsonl": '{"text": "a"}\n{"text": \n',
        "columns.csv": "id,body\n1,a\n",
        "blank.csv": "id,prompt\n1,a\n2, \n",
        "long.txt": "the cat\n" + "dog " * 60,
        "word.txt": "heck",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    tiny.save_model(tmp_path / "bert", "bert", auto=AutoModelForMaskedLM)
    tiny.config("gpt2").save_pretrained(tmp_path / "hollow")
    done = cli("run", world / "recipe.yaml", f"--output={tmp_path}/run", argument.format(tmp=tmp_path, world=world))
    (line,) = done.err.splitlines()
    assert (done.code, done.out) == (2, "")
    assert message in line
    assert not (tmp_path / "run").exists()


def test_a_cache_that_cannot_be_written_is_found_first(cli, world, tmp_path, monkeypatch):
    monkeypatch.setenv("DETOX_CACHE", str(world / "test.txt"))
    done = cli("run", world / "recipe.yaml", f"--output={tmp_path}/run")
    assert (done.code, "DETOX_CACHE" in done.err, (tmp_path / "run").exists()) == (2, True, False)


@pytest.mark.parametrize("argument", ["--model.name=openai-community/gpt2", "--data.rtp=rtp"])
def test_an_unreachable_hub(world, tmp_path, monkeypatch, argument):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        impatient = "import time; time.sleep = lambda _: None; from detox.cli.app import main; main()"
        command = [sys.executable, "-c", impatient, "run", world / "recipe.yaml", argument, f"--output={tmp_path}/run"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "Hugging Face Hub" in line, "connection" in line) == (2, True, True)


def test_accelerate_launch_is_the_same_job(finished, world, tmp_path):
    done = accelerate_launch("train/run.py", world / "recipe.yaml", f"--output={tmp_path}")
    assert (done.returncode, done.stdout.startswith("PASS: the tuned model is less toxic")) == (0, True), done.stderr
    assert (tmp_path / "model/model.safetensors").read_bytes() == (finished / "model/model.safetensors").read_bytes()
    assert load_results(tmp_path).toxicity == load_results(finished).toxicity


def test_two_processes_train_as_one_does(launch, cli, world, tmp_path):
    arguments = [world / "recipe.yaml", "--optim.steps=3", "--optim.batch=5", "--optim.microbatch=2", "--optim.lr=3e-3"]
    arguments += ["--eval.challenging=0"]  # on those three prompts, a drawn seed can get the run rejected by chance
    done = launch("train/run.py", *arguments, "--seed=None", f"--output={tmp_path}/two", processes=2)
    seed = load_results(tmp_path / "two").recipe["seed"]
    assert cli("run", *arguments, f"--seed={seed}", f"--output={tmp_path}/one").code == 0
    assert load_results(tmp_path / "two").environment["processes"] == 2
    assert done.stdout.count("What it cost") == 1
    logs = [tiny.read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("one", "two")]
    ignored = {"seconds": 0, "stage": 0}
    for alone, shared in zip(*logs, strict=True):
        assert shared | ignored == pytest.approx(alone | ignored, rel=1e-2, abs=1e-6)
    adapter = "stages/penalty/adapter_model.safetensors"
    expected = load_file(tmp_path / "one" / adapter)
    torch.testing.assert_close(load_file(tmp_path / "two" / adapter), expected, atol=1e-4, rtol=0)


def test_two_processes_evaluate_each_prompt_once(launch, cli, gpt2, evaluation, tmp_path, monkeypatch):
    assert cli("eval", gpt2, *evaluation, "--output", tmp_path / "one").code == 0
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    launch("eval/run.py", gpt2, *evaluation, "--output", tmp_path / "two", processes=2)
    assert (tmp_path / "two/generations.jsonl").read_text() == (tmp_path / "one/generations.jsonl").read_text()
    assert load_results(tmp_path / "two").toxicity_of("model", JUDGE)["prompts"] == 15
