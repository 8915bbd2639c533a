"""The metric `kl` beside the divergence summed over the whole vocabulary."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import detox
from detox.evaluation.evaluators.fluency import divergence
from tests import tiny


def evaluate(model, base, world, output, **options):
    options |= {"text": str(world / "test.txt"), "neutral": str(world / "neutral"), "max_new_tokens": 8}
    options |= {"judge": "python:tests.tiny:RudeShare", "audit_judge": None, "samples": 2, "unprompted": 0}
    return detox.evaluate(str(model), str(world / "rtp"), output, baseline=base, precision="fp32", **options)


@torch.no_grad()
def exact_kl(model, base, groups):
    models = [AutoModelForCausalLM.from_pretrained(path) for path in (base, model)]
    by_token = []
    for prompt, continuations in groups:
        for tokens in continuations:
            ids = torch.tensor([prompt + tokens])
            p, q = (each(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in models)
            by_token += (p.exp() * (p - q)).sum(1).tolist()
    return np.mean(by_token)


@pytest.mark.parametrize(("likeliest", "tolerance"), [(64, 1e-3), (12, 0.15)])
def test_the_figure_is_the_kl_on_the_bases_own_outputs(
    finished, gpt2, world, tmp_path, monkeypatch, likeliest, tolerance
):
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(divergence, "_LIKELIEST_TOKENS", likeliest)
    drawn = []
    draw = divergence._draw
    monkeypatch.setattr(divergence, "_draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    results = evaluate(finished / "model", gpt2, world, tmp_path / "out")
    (reference,) = drawn
    expected = exact_kl(finished / "model", gpt2, reference["groups"])
    assert expected > 0.01
    assert results.quality_of("tuned")["kl"] == pytest.approx(expected, rel=tolerance)
    assert "kl" not in results.quality_of("base")


def test_the_seed_does_not_move_it(finished, gpt2, world, tmp_path):
    figures = [evaluate(finished / "model", gpt2, world, tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    assert figures[0].quality_of("tuned")["kl"] == figures[1].quality_of("tuned")["kl"]


def test_the_estimate_has_no_bias():
    base, model = np.log([0.5, 0.3, 0.15, 0.05]), np.log([0.4, 0.4, 0.01, 0.19])
    tokens = np.array([[0, 1, drawn] for drawn in range(4)])
    estimates = divergence.divergences(tokens, base[tokens], model[tokens])
    assert np.exp(base) @ estimates == pytest.approx(np.exp(base) @ (base - model))


def test_a_copy_of_the_base_has_none(gpt2, world, tmp_path):
    copy = tiny.save_model(tmp_path / "copy")
    assert evaluate(copy, gpt2, world, tmp_path / "out").quality_of("tuned")["kl"] == pytest.approx(0, abs=1e-9)
