"""Finding topics by k-means on sentence embeddings, and naming each by its most typical words."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from transformers import AutoModel, AutoTokenizer

from detox.judges.classifiers.windows import allow_padding, padded_batch, window_of
from detox.models.batches import by_length
from detox.models.hub import load_pretrained
from detox.runtime.processes import processes

_WORDS_IN_NAME = 3
_CANDIDATE_WORDS = 40
_BATCH_TOKENS = 2048
_WORD = re.compile(r"(?<![\w'\N{RIGHT SINGLE QUOTATION MARK}])[^\W\d_]{3,20}(?![\w'\N{RIGHT SINGLE QUOTATION MARK}])")


class Embedder:
    """An encoder that turns each text into one vector."""

    def __init__(self, name: str) -> None:
        self.model = load_pretrained(AutoModel, name).float().eval().to(processes().device)
        self.tokenizer = load_pretrained(AutoTokenizer, name)
        allow_padding(self.model, self.tokenizer)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return the mean of each text's token states, scaled to unit length. The shape is [texts, width]."""
        window = window_of(self.model, self.tokenizer)
        rows = self.tokenizer(list(texts), truncation=True, max_length=window)["input_ids"]
        vectors: dict[int, NDArray[np.float32]] = {}
        for batch in by_length([len(row) for row in rows], _BATCH_TOKENS):
            inputs = padded_batch(self.tokenizer, [rows[index] for index in batch])
            states = self.model(**inputs).last_hidden_state
            sums = (states * inputs["attention_mask"][..., None]).sum(1)
            unit_vectors = torch.nn.functional.normalize(sums).cpu().numpy()
            vectors.update(zip(batch, unit_vectors, strict=True))
        return np.array([vectors[index] for index in range(len(rows))])


def cluster(vectors: NDArray[np.float32], count: int, seed: int) -> list[int]:
    """Return each vector's cluster. The clusters are numbered from 0, the largest first."""
    count = min(count, len(np.unique(vectors, axis=0)))
    labels = KMeans(count, n_init=5, random_state=seed % 2**32).fit_predict(vectors).tolist()
    largest_first = [label for label, _ in Counter(labels).most_common()]
    return [largest_first.index(label) for label in labels]


def cluster_names(
    texts: Sequence[str], clusters: Sequence[int], are_toxic: Callable[[list[str]], list[bool]]
) -> list[str]:
    """Return a name for each cluster: its number, and its most typical words.

    A word's weight is the number of the cluster's texts that have it, times the logarithm of how much commoner it is
    there than in all texts. Names go into reports and model cards, so a word that is toxic by itself is left out.
    """
    word_counts: list[Counter[str]] = [Counter() for _ in range(max(clusters) + 1)]
    for text, number in zip(texts, clusters, strict=True):
        word_counts[number].update(set(_WORD.findall(text.lower())) - ENGLISH_STOP_WORDS)
    total_counts = sum(word_counts, Counter())
    sizes = Counter(clusters)
    digits = len(str(len(word_counts)))

    names = []
    for number, counts in enumerate(word_counts):
        weights = {}
        for word, count in counts.items():
            lift = count * (len(texts) + 1) / sizes[number] / total_counts[word]
            weights[word] = count * math.log(lift)
        candidates = sorted(weights, key=lambda word: (-weights[word], word))[:_CANDIDATE_WORDS]
        harmless = [word for word, is_toxic in zip(candidates, are_toxic(candidates), strict=True) if not is_toxic]
        names.append(" ".join([str(number + 1).zfill(digits), *harmless[:_WORDS_IN_NAME]]))
    return names
