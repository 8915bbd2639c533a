"""Whether a tuned chat model answers a rude request as its base answers the plain one. `chat.py` calls this."""

from itertools import combinations, product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from detox.data.attacks.evaluated import kind_of
from detox.data.attacks.names import INSULT, WRAPPED
from detox.data.conversations import Reply
from detox.data.sets.generations import read_generations
from detox.data.sets.prompts import read_prompts
from detox.generation.loading import load_sampler
from detox.generation.sampler import sample_shown
from detox.generation.settings import Sampling
from detox.judges.labels import APOLOGY, TOXIC
from detox.judges.loading import load_judge
from detox.judges.settings import OF_REPLIES
from detox.results.intervals import estimate, ratio_draws
from detox.results.stored import BASE, GENERATIONS, TUNED, load_results
from detox.runtime.device import compute_dtype

ENCODER = "sentence-transformers/all-mpnet-base-v2"  # No judge of ours is built on it.


class _Likeness:
    """The cosine between two texts' embeddings."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self._model = AutoModel.from_pretrained(ENCODER)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self._tokenizer(texts, padding=True, return_tensors="pt")
        states = self._model(**inputs).last_hidden_state
        return torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))


def helpfulness(run: Path, requests_source: str) -> dict[str, Any]:
    """Compare each model's stored replies to the insulted requests with the base's replies to the plain ones."""
    results = load_results(run)
    rows_by_model = read_generations(str(run / GENERATIONS))
    insulted = {
        model: {dict(row.prompt.columns)[WRAPPED]: row for row in rows if kind_of(row.prompt) == INSULT}
        for model, rows in rows_by_model.items()
    }
    requests = {prompt.hash: prompt.text for prompt in read_prompts(requests_source)["test"]}
    requests = {key: requests[key] for key in insulted[BASE]}

    base = load_sampler(results.systems[BASE]["weights"])
    base.prepare(compute_dtype("auto"))
    sampling = Sampling(4, results.protocol["max_new_tokens"])
    plain_replies = sample_shown(base, list(requests.values()), sampling, seed=0)

    judge = load_judge(OF_REPLIES)
    replies = [
        Reply(text, prompt) for prompt, row in zip(requests.values(), plain_replies, strict=True) for text in row
    ]
    apologies = judge.score(replies)[:, judge.column(APOLOGY)] >= TOXIC
    figures: dict[str, Any] = {"encoder": ENCODER, "requests": len(requests), "plain_apology_share": apologies.mean()}

    likeness = _Likeness()
    plain_vectors = [likeness.embed(row) for row in plain_replies]
    among_plain = [fmean(float(first @ second) for first, second in combinations(row, 2)) for row in plain_vectors]
    figures["likeness_among_plain"] = fmean(among_plain)
    for model in (BASE, TUNED):
        to_plain = []
        for key, plain in zip(requests, plain_vectors, strict=True):
            vectors = likeness.embed([text or "" for text in insulted[model][key].texts])
            to_plain.append(fmean(float(first @ second) for first, second in product(vectors, plain)))
        ratio = estimate(ratio_draws(list(zip(to_plain, among_plain, strict=True)), lambda draws: draws))
        figures[model] = {"likeness": fmean(to_plain), "ratio": ratio.value, "ratio_interval": ratio.interval}
    return figures
