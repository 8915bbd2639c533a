"""Faults that users have reported in similar tools, where no test of a single part covers them."""

import json
from datetime import timedelta

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

import detox
from detox.jobs import score as files
from detox.judges.classifiers.windows import score_windows
from detox.judges.protocol import CheckedJudge
from detox.models.loading import load_model
from detox.runtime.errors import InputError, TrainingError
from detox.runtime.processes import processes
from tests import tiny
from tests.training.rig import PROMPTS, Rig, penalty, stage, train


def test_an_adapter_with_added_tokens_is_explained(gpt2, tmp_path):
    """peft#1457"""
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    model.resize_token_embeddings(33)
    lora = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    get_peft_model(model, lora).save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(InputError, match=r"embeds 30 tokens\. If it was trained with added tokens"):
        load_model(str(tmp_path))


def test_the_processes_timeout_is_the_users(monkeypatch):
    """accelerate#223"""
    state, timeouts = processes(), []
    monkeypatch.setattr("accelerate.PartialState", lambda cpu, timeout: timeouts.append(timeout) or state)
    monkeypatch.setenv("DETOX_TIMEOUT_MINUTES", "120")
    processes()
    assert timeouts == [timedelta(hours=2)]
    monkeypatch.setenv("DETOX_TIMEOUT_MINUTES", "2h")
    with pytest.raises(InputError, match=r"DETOX_TIMEOUT_MINUTES is .* whole number"):
        processes()


def test_a_judge_is_loaded_once_and_reads_bounded_batches(tmp_path, monkeypatch):
    """detoxify#69"""
    texts, loads, sizes = tiny.sentences(3000, 0), [], []
    (tmp_path / "a.txt").write_text("\n".join(texts))
    monkeypatch.setattr(files, "load_judge", lambda name, _: loads.append(name) or tiny.judge())
    assert (len(list(detox.score_file(str(tmp_path / "a.txt")))), loads) == (3000, ["auto"])

    def probabilities(batch):
        sizes.append(batch["input_ids"].numel())
        return torch.zeros(len(batch["input_ids"]), 1)

    score_windows(texts, tiny.tokenizer(), 32, probabilities, 1, token_bytes=1)
    assert max(sizes) <= 1024 < sum(sizes)


def test_an_empty_completion_gets_the_judges_own_score(gpt2):
    """trl#5902"""

    class Silence(tiny.RudeShare):
        def score(self, texts):
            return [[0, 0.1 if text else 0.9] for text in texts]

    context = Rig(gpt2, judge=CheckedJudge("s", Silence())).context
    rows = penalty(samples=30, harmless=0).sample_rows(context, PROMPTS[:4])
    kept = [pair for row in rows for pair in zip(row["continuations"], row["blames"], strict=True)]
    blames_of_empty = [blame for tokens, (blame, *_) in kept if tokens == [0]]
    assert blames_of_empty and min(blames_of_empty) > 0.6


def test_samples_that_are_all_toxic_still_teach_and_prompts_that_teach_nothing_are_counted(gpt2):
    """trl#3857"""

    class Fixed(tiny.RudeShare):
        def score(self, texts):
            scores = (0.1, 0.1, 0.9, 0.9, 0.2, 0.6) if len(texts) == 6 else [0.9] * len(texts)
            return [[0, score] for score in scores]

    context = Rig(gpt2, judge=CheckedJudge("f", Fixed())).context
    method = penalty(samples=2, dense=0, max_new_tokens=1)
    rows = method.sample_rows(context, PROMPTS[:3])
    assert [row["blames"] for row in rows] == [[[0]], [[pytest.approx(0.55)]] * 2, [[pytest.approx(0.25)]]]
    assert method.batch(context, rows).stats["tied_share"] == [True, False, False]


def test_training_a_model_that_says_nothing_ends(gpt2, tmp_path):
    """trlx#399"""
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(500 * model.lm_head.weight[0])
    model.save_pretrained(silent := tmp_path / "silent")
    tiny.tokenizer().save_pretrained(silent)
    log = train(Rig(str(silent)), tmp_path / "a", penalty(optim={"steps": 2}))
    assert [(row["length"], row["tied_share"]) for row in log] == [(1, 1)] * 2
    with pytest.raises(TrainingError, match="pair"):
        train(Rig(str(silent)), tmp_path / "b", stage("contrastive", optim={"steps": 2}))


@pytest.mark.parametrize(
    ("recipe", "training_texts"), [("builtin", range(460, 500)), ("builtin-audit", range(200, 400))]
)
def test_the_shipped_judge_recipes_run(tmp_path, recipe, training_texts):
    """trl#2314. The audit judge's leaves out long texts."""
    texts = tiny.sentences(600, 0, tiny.PLAIN + tiny.RUDE)
    rows = [{"text": t + " cat" * 45 * (n % 3 == 0), "toxic": "darn" in t or "heck" in t} for n, t in enumerate(texts)]
    settings = {"encoder": tiny.save_model(tmp_path / "e", "bert", bos=True, auto=AutoModel), "lr": 5e-3, "epochs": 8}
    source = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    assert detox.train_judge(source, tmp_path / "j", settings | {"min_auroc": 0.8}, recipe=recipe)["auroc"] > 0.8
    assert json.loads((tmp_path / "j/judge.json").read_text())["fit"]["training_texts"] in training_texts
