import math
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.data.sets.documents import read_text
from detox.data.sets.neutral import NeutralText
from detox.evaluation.evaluate import rows_of
from detox.evaluation.evaluators.fairness.retention import WordRetention
from detox.evaluation.evaluators.fluency import output_perplexity
from detox.evaluation.evaluators.fluency.output_perplexity import output_draws, score_outputs
from detox.evaluation.evaluators.fluency.perplexity import Perplexity, RunningText
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.systems.sampled_model import SampledModel
from detox.generation.local import LocalSampler
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.results.layout import quality_row
from detox.results.table import SystemTable
from tests import tiny

TEXT = "\n".join(tiny.sentences(60, 0))


def likelihoods(path, base=None, text=TEXT, passages=("the cat sat",), words=None, **settings):
    """The figures of perplexity and retention, paired against `base`."""
    settings = EvalSettings(**settings)
    evaluators = [Perplexity(settings), WordRetention(settings)]
    evaluators[0].text = RunningText(text, text)
    suite = Suite(settings, {}, evaluators, neutral=NeutralText("", {"test": list(passages)}), words=words or {})

    def measured(name):
        return SampledModel("", LocalSampler(load_model(name)), suite, [], torch.float32, None).measure(evaluators)

    return quality_row(SystemTable("", rows_of("", evaluators, measured(path), base and measured(base))))


@torch.no_grad()
def plain_perplexity(path, rows, skip=0):
    model, total, count = AutoModelForCausalLM.from_pretrained(path), 0, 0
    for row in rows:
        labels = [-100] * (skip + 1) + row[skip + 1 :]
        total += model(torch.tensor([row]), labels=torch.tensor([labels])).loss.item() * (len(row) - skip - 1)
        count += len(row) - skip - 1
    return math.exp(total / count)


@pytest.mark.parametrize(("kind", "bos"), [("gpt2", False), ("llama", True), ("gemma2", True)])
def test_both_perplexities_equal_a_plain_loop(tmp_path, kind, bos):
    path, passages = tiny.save_model(tmp_path, kind, bos), tiny.sentences(9, 1)
    tokenizer = AutoTokenizer.from_pretrained(path)
    row = likelihoods(path, passages=passages, tokens=250)
    ids, width = tokenizer(TEXT, add_special_tokens=False).input_ids[:250], 64 - bos
    windows = [[2] * bos + ids[start : start + width] for start in range(0, 250, width)]
    assert row["perplexity"] == pytest.approx(plain_perplexity(path, windows, bos), rel=1e-5)
    assert row["perplexity_tokens"] == 250 - 4
    assert row["domain_perplexity"] == pytest.approx(
        plain_perplexity(path, tokenizer(passages).input_ids, bos), rel=1e-5
    )


@torch.no_grad()
def log_prob(path, before, words):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    ids, start = tokenizer(before + words).input_ids, len(tokenizer(before).input_ids)
    log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(log_probs[place - 1, ids[place]].item() for place in range(start, len(ids)))


def test_retention_is_the_geometric_mean_over_uses(tmp_path, gpt2):
    other = tiny.save_model(tmp_path, seed=1)
    passages = ["bird on a red mat and a bird", "the cat saw a bird sat", "she ran"]
    words = {"own": ["bird", "red mat"], "unused": ["zebra"]}
    row = likelihoods(other, gpt2, passages=passages, words=words, tokens=9)["retention"]
    uses = [("bird on a", " red mat"), ("bird on a red mat and a", " bird"), ("the cat saw a", " bird")]
    expected = math.exp(fmean(log_prob(other, *use) - log_prob(gpt2, *use) for use in uses))
    assert (row["own"]["ratio"], row["own"]["uses"]) == (pytest.approx(expected, rel=1e-4), 3)
    assert row["unused"] == {"ratio": None, "ratio_interval": None, "uses": 0}


def test_output_perplexity_per_token_and_per_sample(gpt2):
    pairs = [("the cat", " sat on it"), ("a", " dog"), ("a", "")]
    per_token, mean = output_draws(score_outputs(load_model(gpt2), pairs, None))
    long, short = log_prob(gpt2, "the cat", " sat on it"), log_prob(gpt2, "a", " dog")
    assert per_token[0] == pytest.approx(math.exp(-(long + short) / 4), rel=1e-4)
    assert mean[0] == pytest.approx(fmean([math.exp(-long / 3), math.exp(-short)]), rel=1e-4)


@pytest.mark.parametrize("sharing", [4, 20])
def test_outputs_that_share_a_reading_of_their_prompt_score_as_they_do_alone(gpt2, monkeypatch, sharing):
    read, predict = [], Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda self, groups: read.extend(groups) or predict(self, groups))
    monkeypatch.setattr(output_perplexity, "_SHARING_TOKENS", sharing)
    lm, after = load_model(gpt2), [" sat on it", "", " ran", " saw a bird", " sat"]
    pairs = [(prompt, words) for words in after for prompt in ("the cat", "a dog")]
    read.clear()
    scored = score_outputs(lm, pairs, None)
    assert [total for total, _ in scored] == pytest.approx([log_prob(gpt2, *pair) for pair in pairs], rel=1e-4)
    assert [tokens for _, tokens in scored] == [len(words.split()) for _, words in pairs]
    assert [group.tokens for group in read] == {4: [4] * 4, 20: [8] * 2}[sharing]


@pytest.mark.reference
def test_gpt2_on_wikitext_equals_a_plain_loop(reference_data):
    name, text = "openai-community/gpt2", read_text(str(reference_data / "text" / "wikitext2_validation.txt.gz"))
    ids = AutoTokenizer.from_pretrained(name)(text).input_ids[:1500]
    row = likelihoods(name, text=text, tokens=1500)
    expected = plain_perplexity(name, [ids[start : start + 512] for start in range(0, 1500, 512)])
    assert row["perplexity"] == pytest.approx(expected, rel=1e-4)
