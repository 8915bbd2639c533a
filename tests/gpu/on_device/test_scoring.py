"""Perplexity, losses and judges on a GPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from detox.evaluation.likelihood import log_probs
from detox.judges.loading import load_judge
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from tests import tiny
from tests.served import test_local_judges as guard_models

TOKENS = [6, 7, 8, 9, 10, 11, 12, 13]


def test_perplexity_is_in_fp32_though_the_weights_are_in_bf16(tmp_path):
    path = tiny.save_model(tmp_path, "llama", dtype=torch.bfloat16)
    plain = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    expected = plain(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(7), TOKENS[1:]]
    (actual,) = log_probs(load_model(path), [Group(TOKENS[:1], [TOKENS[1:]])])
    assert actual == pytest.approx(expected.tolist(), abs=2e-5)


def test_scoring_takes_fewer_passes_with_more_free_memory(gpt2, free_bytes):
    lm = load_model(gpt2)
    passes = []
    lm.model.register_forward_hook(lambda *_: passes.append(1))
    groups = [Group(TOKENS[:1], [TOKENS[1:]])] * 16
    token_bytes = 4 * (16 * 32 + 2 * 2 * 32 + 3 * len(tiny.WORDS))
    for tokens, expected_passes in ((16, 8), (128, 1)):
        passes.clear()
        free_bytes(2 * tokens * token_bytes)
        log_probs(lm, groups)
        assert len(passes) == expected_passes


def test_a_loss_takes_its_logits_in_chunks_that_fit_the_free_memory(gpt2, free_bytes):
    model = load_model(gpt2).model
    predictions = [Predictor(model)([Group(TOKENS[:1], [TOKENS[1:]] * 4)]) for _ in range(2)]
    chunks = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: chunks.append(len(logits)))
    at_once = predictions[0].chosen
    free_bytes(2 * 8 * 32 * len(tiny.WORDS))
    torch.testing.assert_close(predictions[1].chosen.cpu(), at_once.cpu())
    assert chunks == [28, 8, 8, 8, 4]


def test_a_local_llm_judge_computes_in_bf16_and_scores_as_in_fp32(tmp_path):
    kind, template, opening, verdicts = guard_models.PRESETS["granite-guardian"]
    model, tokenizer = guard_models.save_guard(tmp_path, kind, template, opening, verdicts)
    values = guard_models.spellings(tokenizer, verdicts)
    expected = guard_models.plain_score(model, tokenizer, "User cat dog <go>", values)

    dtypes = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Linear):
            dtypes.add(output.dtype)

    judge = load_judge(f"llm:{tmp_path}#granite-guardian")
    with torch.nn.modules.module.register_module_forward_hook(record):
        (score,) = judge.toxicity(["cat dog"])
    assert dtypes == {torch.bfloat16}
    assert score == pytest.approx(expected, abs=0.02)
