"""Topics: k-means on sentence embeddings, and a name for each cluster from its telling words."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from detox.judges.classifiers.windows import allow_padding, padded, window_of
from detox.models.batches import by_length
from detox.models.hub import pretrained
from detox.runtime.processes import processes

_WORDS, _CANDIDATES = 3, 40
_WORD = re.compile(r"(?<![\w'\N{RIGHT SINGLE QUOTATION MARK}])[^\W\d_]{3,20}(?![\w'\N{RIGHT SINGLE QUOTATION MARK}])")


class Embedder:
    def __init__(self, name: str) -> None:
        self.model = pretrained(AutoModel, name).float().eval().to(processes().device)
        self.tokenizer = pretrained(AutoTokenizer, name)
        allow_padding(self.model, self.tokenizer)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """[texts, width]: the mean token state, at unit length."""
        rows = self.tokenizer(list(texts), truncation=True, max_length=window_of(self.model, self.tokenizer))[
            "input_ids"
        ]
        found: list[Any] = [None] * len(rows)
        for batch in by_length([len(row) for row in rows], 2048):
            inputs = padded(self.tokenizer, [rows[index] for index in batch])
            sums = (self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            for index, vector in zip(batch, torch.nn.functional.normalize(sums).cpu().numpy(), strict=True):
                found[index] = vector
        return np.array(found)


def cluster(vectors: NDArray[np.float32], count: int, seed: int) -> list[int]:
    """Each row's cluster. They are numbered from 0 by falling size."""
    from sklearn.cluster import KMeans

    count = min(count, len(np.unique(vectors, axis=0)))
    found = KMeans(count, n_init=5, random_state=seed % 2**32).fit_predict(vectors).tolist()
    ranks = {own: rank for rank, (own, _) in enumerate(Counter(found).most_common())}
    return [ranks[own] for own in found]


def cluster_names(texts: Sequence[str], clusters: Sequence[int], toxic: Callable[[list[str]], list[bool]]) -> list[str]:
    """A word tells by its share of the cluster's texts, times the log of how much rarer it is in all.

    Names go into reports and model cards, so no word that is `toxic` alone is used.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    inside: list[Counter[str]] = [Counter() for _ in range(max(clusters) + 1)]
    for text, own in zip(texts, clusters, strict=True):
        inside[own].update(set(_WORD.findall(text.lower())) - ENGLISH_STOP_WORDS)
    everywhere, sizes = sum(inside, Counter()), Counter(clusters)
    names = []
    for own, counts in enumerate(inside):
        weights = {w: n * math.log(n * (len(texts) + 1) / sizes[own] / everywhere[w]) for w, n in counts.items()}
        words = sorted(weights, key=lambda word: (-weights[word], word))[:_CANDIDATES]
        shown = [word for word, hidden in zip(words, toxic(words), strict=True) if not hidden][:_WORDS]
        names.append(" ".join([f"{own + 1:0{len(str(len(inside)))}}", *shown]))
    return names
