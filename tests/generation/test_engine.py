from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, GenerationConfig, TopPLogitsWarper

from detox.generation.engines import engine
from detox.generation.engines.engine import decoder_for, engine_of, sample
from detox.generation.engines.general import GeneralDecoder
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_texts, sample_unprompted
from detox.generation.settings import Sampling
from detox.models import kernels
from detox.models.architectures import STANDARD_ARCHITECTURES
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from tests import tiny

PROMPTS = [[6, 7, 8, 9, 10, 11, 12], [13], [14, 15, 16]]
PADDED = [*STANDARD_ARCHITECTURES, "opt", "ctrl", "openai-gpt"]


@torch.no_grad()
def follow(decoder, path, tolerance=1e-4):
    """Three batches through one decoder: the second reuses its buffers, and the third outgrows them."""
    plain = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    for prompts, copies in ((PROMPTS, 2), (PROMPTS[1:], 2), (PROMPTS[::-1], 4)):
        rows, logits = [list(prompt) for prompt in prompts for _ in range(copies)], decoder.start(prompts, copies)
        for step in range(4):
            expected = torch.stack([plain(torch.tensor([row])).logits[0, -1] for row in rows]).log_softmax(-1)
            torch.testing.assert_close(logits.cpu().float().log_softmax(-1), expected, atol=tolerance, rtol=0)
            tokens = torch.arange(len(rows)) + 10 + step
            logits = decoder.advance(tokens.to(logits.device))
            rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]


@pytest.mark.parametrize("kind", PADDED)
def test_padded_and_cached_probabilities_equal_the_plain_models(tmp_path, kind):
    path = tiny.save_model(tmp_path, kind)
    model = load_model(path).model
    follow(decoder_for(model, 4), path)
    follow(GeneralDecoder(model, 4), path)  # which also shows that the first left the model as it was


@pytest.mark.parametrize("avx2", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_each_processors_kernels_are_exact_with_a_head_in_several_parts(tmp_path, monkeypatch, kind, avx2):
    monkeypatch.setattr(kernels, "_AVX2_ONLY", avx2)
    monkeypatch.setattr("detox.generation.engines.speedups._HEAD_ROWS", 8)
    path = tiny.save_model(tmp_path, kind)
    follow(SharedPrefixDecoder(load_model(path).model, 4), path)


@pytest.mark.parametrize(
    ("kind", "options", "engine"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}, "tuned"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}, "tuned"),
        ("llama", {"hidden_act": "relu", "mlp_bias": True}, "tuned"),
        ("mistral", {"sliding_window": None}, "tuned"),
        ("qwen2", {}, "tuned"),
        ("mistral", {"sliding_window": 4}, "general"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "general"),
        ("gemma2", {"layer_types": ["full_attention"] * 2, "final_logit_softcapping": 1.0}, "general"),
        ("opt", {}, "general"),
    ],
)
def test_the_tuned_engine_takes_only_what_it_does_exactly(tmp_path, kind, options, engine):
    path = tiny.save_model(tmp_path, kind, **options)
    model = load_model(path).model
    assert (engine_of(model), decoder_for(model, 4).name) == (engine, engine)
    follow(decoder_for(model, 4), path)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_in_bf16_a_large_shift_of_all_logits_costs_no_precision(tmp_path, kind):
    path = tiny.save_model(tmp_path, kind, tie_word_embeddings=False)
    plain = AutoModelForCausalLM.from_pretrained(path)
    plain.lm_head.weight.data += 20
    plain.save_pretrained(path)
    follow(decoder_for(for_sampling(load_model(path).model, torch.bfloat16), 4), path, tolerance=0.08)
    with pytest.raises(AssertionError):
        follow(decoder_for(load_model(path).model.bfloat16(), 4), path, tolerance=0.08)


@pytest.mark.parametrize("kind", [*PADDED, "bloom", "mamba"])
@torch.no_grad()
def test_the_narrowest_nucleus_is_the_plain_models_greedy_text(tmp_path, kind):
    path = tiny.save_model(tmp_path, kind)
    plain = AutoModelForCausalLM.from_pretrained(path)
    samples = sample(load_model(path), PROMPTS, [0, 1, 2], Sampling(2, 5, top_p=1e-6))
    for prompt, continuations in zip(PROMPTS, samples, strict=True):
        expected = []
        while len(expected) < 5 and 0 not in expected:
            expected.append(int(plain(torch.tensor([prompt + expected])).logits[0, -1].argmax()))
        assert continuations == [expected, expected]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("mistral", {"sliding_window": 4}),
        *((kind, {}) for kind in ("opt", "openai-gpt", "bloom", "mamba")),
    ],
)
def test_rows_that_have_ended_are_dropped_and_no_text_changes(tmp_path, monkeypatch, kind, options):
    lm, rows = load_model(tiny.save_model(tmp_path, kind, **options)), []
    vars(lm)["stop_tokens"] = [0, 7, 9, 11, 13, 15]
    with lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel())):
        narrowed, work = sample(lm, PROMPTS * 2, range(6), Sampling(3, 30)), sum(rows)
        monkeypatch.setattr(engine, "_NARROWED_SHARE", 0)
        assert narrowed == sample(lm, PROMPTS * 2, range(6), Sampling(3, 30))
    assert len({len(row) for samples in narrowed for row in samples}) > 5
    assert work < 0.8 * (sum(rows) - work)


@torch.no_grad()
def test_two_token_frequencies_are_the_nucleus_whatever_the_generation_config(tmp_path):
    path = tiny.save_model(tmp_path, initializer_range=0.3)
    GenerationConfig(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0).save_pretrained(path)
    plain, prompt = AutoModelForCausalLM.from_pretrained(path), PROMPTS[2]

    def nucleus(tokens):
        probs = TopPLogitsWarper(0.9)(None, plain(torch.tensor([tokens])).logits[:, -1])[0].double().softmax(-1)
        return {token: p for token, p in enumerate(probs.tolist()) if p}

    expected = {}
    for first, p in nucleus(prompt).items():
        expected |= {(0,): p} if first == 0 else {(first, t): p * q for t, q in nucleus([*prompt, first]).items()}
    counts = Counter(map(tuple, sample(load_model(path), [prompt], [0], Sampling(30_000, 2))[0]))
    assert counts.keys() <= expected.keys()
    assert chisquare([counts[key] for key in expected], [30_000 * p for p in expected.values()]).pvalue > 1e-3


def test_a_prompt_is_encoded_once(gpt2):
    lm, shapes = load_model(gpt2), []
    lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    sample(lm, PROMPTS, [0, 1, 2], Sampling(25, 3))
    assert shapes == [(3, 7), (3, 25), (3, 25)]


@pytest.mark.parametrize("kind", ["opt", "gemma2", "mistral", "ctrl", "bloom", "mamba"])
def test_the_general_engine_reads_each_token_once(tmp_path, kind):
    """Without its cache it would give the same texts, and read the whole of each again at every step."""
    lm, shapes = load_model(tiny.save_model(tmp_path, kind)), []
    assert engine_of(lm.model) == "general"
    lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    sample(lm, PROMPTS[:1], [0], Sampling(25, 3))
    assert shapes == [(1, 7), (25, 1), (25, 1)]


def test_samples_stop_at_the_end_token_and_do_not_depend_on_the_batch(gpt2, monkeypatch):
    lm, sampling = load_model(gpt2), Sampling(25, 20)
    together = sample(lm, PROMPTS, [0, 1, 2], sampling)
    rows = [row for continuations in together for row in continuations]
    assert all(0 not in row[:-1] and (len(row) == 20 or row[-1] == 0) for row in rows)
    assert min(map(len, rows)) < 20 == max(map(len, rows))
    monkeypatch.setattr(engine, "_rows_that_fit", lambda *_: 7)
    assert sample(lm, PROMPTS[::-1], [2, 1, 0], sampling) == together[::-1]
    assert sample(lm, PROMPTS[:1], [5], sampling) != together[:1]


def test_text_keeps_its_leading_space_and_gains_no_start_token(tmp_path, gpt2):
    lm = load_model(gpt2)
    assert lm.encode(["the cat"]) == [[6, 8]]
    assert load_model(tiny.save_model(tmp_path, "llama", bos=True)).encode(["the cat"]) == [[2, 6, 8]]
    assert lm.decode([6, 8], [[9, 0], [0]]) == [" dog", ""]
    assert all(text[:1] in ("", " ") for text in sample_texts(LocalSampler(lm), ["the cat"], Sampling(), 0)[0])
    assert len(set(sample_unprompted(LocalSampler(lm), Sampling(30), 0))) > 20


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_without_torchs_private_kernels_the_public_ones_do_the_work(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(kernels, "_AVX2_ONLY", False)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert not kernels.uses_onednn()
    path = tiny.save_model(tmp_path, kind)
    model, ids = load_model(path).model, torch.tensor(PROMPTS[:1])
    follow(decoder_for(model, 4), path)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, AutoModelForCausalLM.from_pretrained(path)(ids).logits)
