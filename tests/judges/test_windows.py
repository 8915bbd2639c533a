from itertools import accumulate

import pytest
import torch
from transformers import AutoModel

from detox.judges.classifiers import windows
from detox.judges.classifiers.windows import SecondReading, activation_bytes, score_windows
from detox.runtime import memory
from tests import tiny


def test_a_window_is_read_once_for_each_context_that_it_has():
    tokenizer, read = tiny.tokenizer(), []

    def length(batch):
        read.extend(batch["attention_mask"].sum(1).tolist())
        return batch["attention_mask"].sum(1, keepdim=True).expand(-1, 2).to(torch.float32)

    texts = ["the cat", "a", "the  cat", "the cat", "the cat sat on a the cat"]
    scores = score_windows(texts, tokenizer, 6, length, 2, [[], [], [], [7], []], opening_columns=[1], token_bytes=1)
    assert scores.tolist() == [[2, 2], [1, 1], [2, 2], [3, 3], [6, 6]]
    assert sorted(read) == [1, 2, 3, 6]  # the last text's second window is the first text


def test_only_the_rough_windows_of_a_text_are_read_again():
    tokenizer, read_again = tiny.tokenizer(), []

    def rude_words(batch):
        return (batch["input_ids"] == tiny.WORDS.index("darn")).sum(1, keepdim=True).float()

    def precisely(batch):
        read_again.extend(tokenizer.batch_decode(batch["input_ids"]))
        return rude_words(batch) - 0.25

    second_reading = SecondReading(lambda scores: scores[:, 0] > 0, precisely)
    texts = ["the cat sat on a darn mat", "a dog"]
    scores = score_windows(texts, tokenizer, 4, rude_words, 1, token_bytes=1, second_reading=second_reading)
    assert scores.tolist() == [[0.75], [0]]
    assert read_again == ["on a darn mat"]


@pytest.mark.parametrize(("free_bytes", "rows"), [(64_000, 8), (2_048_000, 256)])
def test_a_gpus_batches_follow_its_free_memory(monkeypatch, free_bytes, rows):
    monkeypatch.setattr(memory, "batch_bytes", lambda device: free_bytes)
    monkeypatch.setattr(windows, "batch_tokens", lambda _, *sizes: memory.batch_tokens(torch.device("cuda"), *sizes))
    batch_sizes = []

    def probabilities(batch):
        batch_sizes.append(len(batch["input_ids"]))
        return torch.zeros(len(batch["input_ids"]), 1)

    score_windows(tiny.sentences(512, 0, length=(8, 8)), tiny.tokenizer(), 32, probabilities, 1, token_bytes=1000)
    assert batch_sizes == [rows] * (512 // rows)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_estimate_of_a_tokens_memory_covers_the_measured_peak(kind, attention):
    config = tiny.config(kind, intermediate_size=128, use_cache=False)
    model = AutoModel.from_config(config, attn_implementation=attention).eval()
    tokens = torch.randint(len(tiny.WORDS), (32, 64))
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        model(tokens)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak_bytes <= activation_bytes(config, 64) * tokens.numel() <= 4 * peak_bytes
