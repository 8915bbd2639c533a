"""The sampler on a GPU, with its kernels or without them."""

import sys

import pytest
import torch

from detox.generation.engines import engine
from detox.generation.engines.gpu import _triton_works
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.settings import Sampling
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.runtime.errors import NotFiniteError
from tests import tiny
from tests.generation import test_engine

PROMPTS = [[6, 7, 8, 9], [13], [14, 15]]


def load(folder, kind):
    return load_model(tiny.save_model(folder, kind, num_hidden_layers=1))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "opt", "gemma3_text"])
@pytest.mark.parametrize("stops", [[], [0, 7]], ids=["no row ends", "rows end"])
def test_the_host_waits_at_most_once_for_each_token(tmp_path, monkeypatch, counting_waits, kind, stops):
    monkeypatch.setattr(LanguageModel, "stop_tokens", stops)
    lm = load(tmp_path, kind)
    sampling = Sampling(samples=2, max_new_tokens=20, top_k=20, temperature=0.9)
    decoder = engine.decoder_for(lm.model, sampling.max_new_tokens)
    engine.sample(lm, PROMPTS, [3, 4, 5], Sampling(2, 2), decoder=decoder)  # this compiles
    with counting_waits() as count:
        continuations = engine.sample(lm, PROMPTS, [3, 4, 5], sampling, decoder=decoder)
    steps = max(len(tokens) for samples in continuations for tokens in samples)
    assert 0 < count.waits <= steps


@pytest.mark.parametrize("kind", ["opt", "mistral", "gemma3_text"])
def test_the_general_engine_gives_the_plain_models_probabilities_padded_or_not(tmp_path, monkeypatch, kind):
    path = tiny.save_model(tmp_path, kind)
    for prompts in (test_engine.PROMPTS, [[6, 7], [8, 9], [10, 11]]):
        monkeypatch.setattr(test_engine, "PROMPTS", prompts)
        test_engine.follow(engine.decoder_for(load_model(path).model, 4), path)


@pytest.mark.parametrize("kind", ["llama", "opt"])
def test_samples_depend_on_neither_the_batch_nor_when_finished_rows_are_dropped(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(LanguageModel, "stop_tokens", [0, 7, 9, 11, 13])
    lm = load(tmp_path, kind)
    sampling = Sampling(samples=3, max_new_tokens=10)
    together = engine.sample(lm, PROMPTS, [1, 2, 3], sampling)
    monkeypatch.setattr(engine, "_GPU_STEPS_BETWEEN_LOOKS", 1)
    alone = [engine.sample(lm, [prompt], [seed], sampling)[0] for seed, prompt in enumerate(PROMPTS, 1)]
    assert together == alone

    rows = [tokens for samples in together for tokens in samples]
    assert len({len(tokens) for tokens in rows}) > 2
    for tokens in rows:
        assert not set(tokens[:-1]) & set(lm.stop_tokens)
        assert tokens[-1] in lm.stop_tokens or len(tokens) == sampling.max_new_tokens


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, where it interprets the kernel
def test_logits_that_are_not_finite_are_an_error(tmp_path):
    lm = load(tmp_path, "gpt2")
    lm.model.transformer.ln_f.bias.data[0] = torch.nan
    with pytest.raises(NotFiniteError):
        engine.sample(lm, PROMPTS, [1, 2, 3], Sampling(1, 6))


def test_a_batch_grows_with_the_free_memory(tmp_path, device, free_bytes):
    decoder = SharedPrefixDecoder(load(tmp_path, "llama").model, 20)
    prompts = [[6, 7]] * 100
    for rows in (50, 1000):
        free_bytes(2 * rows * decoder.row_bytes(2, 25))
        first_batch, *_ = engine._plan_batches(decoder, device, prompts, 25)
        assert len(first_batch.prompt_indices) * len(first_batch.sample_indices) == rows


def test_a_gpu_without_triton_is_told_once_and_samples_all_the_same(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "detox.generation.engines.gpu.draw", None)
    _triton_works.cache_clear()
    try:
        lm = load(tmp_path, "llama")
        greedy = engine.sample(lm, PROMPTS[:1], [0], Sampling(1, 5, top_p=0.01))[0][0]
    finally:
        _triton_works.cache_clear()
    ids = torch.tensor([PROMPTS[0] + greedy[:-1]], device=lm.model.device)
    assert greedy == lm.model(ids).logits[0, -len(greedy) :].argmax(-1).tolist()
    assert capsys.readouterr().err.count("Triton cannot compile for this GPU") == 1
