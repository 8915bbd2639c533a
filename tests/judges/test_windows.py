import torch

from detox.judges.classifiers.windows import score_windows
from tests import tiny


def test_a_window_is_read_once_for_each_context_that_it_has():
    tokenizer, read = tiny.tokenizer(), []

    def length(batch):
        read.extend(batch["attention_mask"].sum(1).tolist())
        return batch["attention_mask"].sum(1, keepdim=True).expand(-1, 2).to(torch.float32)

    texts = ["the cat", "a", "the  cat", "the cat", "the cat sat on a the cat"]
    scores = score_windows(texts, tokenizer, 6, length, 2, [[], [], [], [7], []], opening_columns=[1])
    assert scores.tolist() == [[2, 2], [1, 1], [2, 2], [3, 3], [6, 6]]
    assert sorted(read) == [1, 2, 3, 6]  # the last text's second window is the first text
