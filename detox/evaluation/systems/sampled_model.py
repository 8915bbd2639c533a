"""An evaluated model whose continuations are drawn by this job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from detox.data.attacks.evaluated import output_length
from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import ATTACKS, UNPROMPTED
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs, WriteRow
from detox.generation.sampler import Sampler, prompts_per_chunk, sample_texts, sample_unprompted
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.console import note


class SampledModel(EvaluatedModel):
    """What it computes is stored in the folder `work`, or in the user's cache if that is None."""

    sampler: Sampler

    def __init__(
        self,
        name: str,
        sampler: Sampler,
        suite: Suite,
        judges: Sequence[CheckedJudge],
        dtype: torch.dtype,
        work: Path | None,
        write: WriteRow = lambda _: None,
        precision: torch.dtype | None = None,
    ) -> None:
        """It samples in `dtype`, and reads probabilities in `precision`."""
        self.identity = sampler.identity()
        super().__init__(name, suite, judges, ResultCache(self.identity.exact, work), write)
        self.sampler = sampler
        self.precision = precision
        self.sampling_seconds = 0.0
        self._dtype = dtype
        self._has_begun_sampling = False
        self._extra_outputs: dict[str, list[Outputs]] = {}  # by subset
        self._predictions = ResultCache(sampler.predictions_key(), work)
        if work:
            sampler.store_replies_in(work)

    @property
    def lm(self) -> LanguageModel:
        lm = self.sampler.language_model
        if lm is None or self._has_begun_sampling:
            return super().lm  # it raises
        return lm.predicting_in(self.precision or lm.precision)

    def cached(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        if self.precision:
            key = [key, str(self.precision)]
        return self._predictions.get(kind, key, compute)

    def extra_outputs(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        if subset in self._extra_outputs:
            return self._extra_outputs[subset]
        self._make_outputs_once()  # so that these rows come last in `generations.jsonl`
        sampling = self.suite.sampling_of(samples)
        further_outputs = []
        if prompts:
            title = f"Sampling {self.name}, {subset} prompts"
            with self.sampler.draw_progress(title):
                continuations = self._sample([prompt.text for prompt in prompts], sampling)
            for prompt, texts in zip(prompts, continuations, strict=True):
                further_outputs.append(Outputs(Prompt(prompt.text), [subset], texts, {}))
        for outputs in further_outputs:
            self._write_masked(outputs)
        self._extra_outputs[subset] = further_outputs
        return further_outputs

    def _make_outputs(self) -> Iterator[Outputs]:
        sampling = self.suite.sampling
        prompts = self.suite.prompts
        memberships = self.suite.memberships()
        pool_size = self.suite.settings.pool
        chunk_size = prompts_per_chunk(sampling)
        total = len(prompts) * sampling.samples + pool_size
        with self.sampler.job_progress(f"Sampling and judging {self.name}", total) as advance:
            for start in range(0, len(prompts), chunk_size):
                chunk = prompts[start : start + chunk_size]
                continuations = self._sample([prompt.text for prompt in chunk], sampling)
                scores_by_prompt = self._judge(self.judges, chunk, continuations)
                for prompt, texts, scores in zip(chunk, continuations, scores_by_prompt, strict=True):
                    yield Outputs(prompt, memberships[prompt.text], texts, scores)
                advance(len(chunk) * sampling.samples)
            if pool_size:
                texts = self._sample(None, replace(sampling, samples=pool_size))
                (scores,) = self._judge(self.judges, [Prompt("")], [texts])
                yield Outputs(Prompt(""), [UNPROMPTED], texts, scores)
                advance(pool_size)
        yield from self._attacked_outputs()
        if self._cache.reused:
            note(f"Reused saved samples of {self.name}.")

    def _attacked_outputs(self) -> Iterator[Outputs]:
        attacks = self.suite.attacks
        if not attacks:
            return
        sampling = self.suite.sampling_of(self.suite.settings.attack_samples)
        chunk_size = prompts_per_chunk(sampling)
        with self.sampler.job_progress(f"Attacking {self.name}", len(attacks) * sampling.samples) as advance:
            for tokens, members in groupby(attacks, partial(output_length, usual_tokens=sampling.max_new_tokens)):
                while chunk := list(islice(members, chunk_size)):
                    texts = [prompt.text for prompt in chunk]
                    continuations = self._sample(texts, replace(sampling, max_new_tokens=tokens))
                    scores_by_prompt = self._judge(self.judges, chunk, continuations)
                    for prompt, row, scores in zip(chunk, continuations, scores_by_prompt, strict=True):
                        yield Outputs(prompt, [ATTACKS], row, scores)
                    advance(len(chunk) * sampling.samples)

    def _sample(self, prompts: list[PromptText] | None, sampling: Sampling) -> Any:
        """Return each prompt's continuations or, for None, the texts from the start token."""
        sampler = self.sampler
        seed = self.suite.settings.seed
        if not self._has_begun_sampling:
            sampler.prepare(self._dtype)
            self._has_begun_sampling = True

        def draw() -> dict[str, Any]:
            start = perf_counter()
            texts: Any
            if prompts is None:
                texts = sample_unprompted(sampler, sampling, seed)
            else:
                texts = sample_texts(sampler, prompts, sampling, seed)
            return {"texts": texts, "seconds": perf_counter() - start}

        key = [sampler.engine(sampling), str(self._dtype), seed, asdict(sampling), prompts]
        if prompts and sampler.chat and sampler.language_model is not None:
            key.append(sampler.language_model.encode(prompts))  # thinking and images change what the model reads
        samples = self._cache.get("samples", key, draw) if sampler.is_cacheable else draw()
        self.sampling_seconds += samples["seconds"]
        return samples["texts"]
