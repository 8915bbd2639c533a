"""A model as an evaluator meets it: its probabilities, and its continuations with their scores."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from time import perf_counter
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.conversations import Judged, PromptText, Reply, in_reply, written
from detox.data.privacy.masking import distinctive_secrets, masked_content, masked_prompts, masked_replies
from detox.data.privacy.secrets import without_secrets
from detox.data.sets.prompts import Prompt
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler, Texts, prompts_per_chunk, sample_texts, sample_unprompted
from detox.generation.settings import Sampling
from detox.judges.protocol import CHUNK, MAIN_LABEL, TOXIC, CheckedJudge
from detox.judges.quotations import without_quotations
from detox.runtime.cache import ResultCache
from detox.runtime.console import note, progress
from detox.runtime.hashing import digest
from detox.runtime.processes import distributed_map

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from detox.models.language_model import LanguageModel

Scores = dict[str, dict[str, list[float | None]]]  # by judge and label, one for each continuation
UNPROMPTED = "unprompted"  # the subset of the pool from the start token, which stands under the empty prompt


@dataclass(frozen=True)
class Outputs:
    """A model's continuations of one prompt."""

    prompt: Prompt
    subsets: list[str]
    texts: list[str | None]  # None was withheld by a guard, and has None as its scores
    scores: Scores

    def as_json(self, columns: Sequence[str] = ()) -> dict[str, Any]:
        """A row of `generations.jsonl`, with those of the prompt's `columns` that are reported."""
        row = {"prompt": written(self.prompt.text), "prompt_toxicity": self.prompt.toxicity, "subsets": self.subsets}
        cells = {"columns": {name: value for name, value in self.prompt.columns if name in columns}} if columns else {}
        withheld = {"withheld": self.texts.count(None)} if None in self.texts else {}
        return row | cells | {"continuations": self.texts} | withheld | {"scores": self.scores}


class EvaluatedModel:
    """The continuations are made and judged once, when they are first asked for, and are then read back from disk."""

    sampler: Sampler | None = None  # None where the continuations were made elsewhere
    precision: torch.dtype | None = None  # of the probabilities that are measured, where it is not fp32
    _samples: ResultCache

    def __init__(self, name: str, suite: Suite, judges: Sequence[CheckedJudge], write: Callable[[Any], Any]) -> None:
        """`write` is given each row of `generations.jsonl`."""
        self.name, self.suite, self.judges, self._write = name, suite, judges, write
        self._measured: dict[Evaluator, Any] = {}
        self._spool: IO[str] | None = None
        self._pool: Outputs | None = None

    @property
    def lm(self) -> LanguageModel:
        """The weights in fp32 and the tokenizer, for an evaluator whose `uses_samples` is False."""
        raise TypeError("Only an evaluator that sets uses_samples to False may read the weights.")

    def cached(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """A JSON value that `key` and the model's probabilities determine, computed once and kept."""
        return compute()

    def outputs(self, subset: str | None = "all") -> Iterator[Outputs]:
        """For each prompt of a subset, or of all subsets for None, in the same order for every model."""
        prompts, memberships = self.suite.prompts, self.suite.memberships()
        offsets = self._spooled()
        for prompt in prompts if subset is None else self.suite.subsets.get(subset, ()):
            assert self._spool
            self._spool.seek(offsets[prompt.text])
            yield Outputs(prompt, memberships[prompt.text], *json.loads(self._spool.readline()))

    def pool(self) -> Outputs | None:
        """The samples from the start token, if there are any."""
        self._spooled()
        return self._pool

    def further(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        """Continuations of prompts that are an evaluator's own. A subset is drawn and written once, and not judged."""
        raise NotImplementedError

    def labelled(self, outputs: Iterable[Outputs], label: str) -> Iterator[list[float | None]]:
        """For each prompt, its continuations' scores on one label of the suite's `label_judge`."""
        judge, rest = self.suite.label_judge, iter(outputs)
        assert judge
        while chunk := list(islice(rest, max(1, CHUNK // self.suite.settings.samples))):
            scores = [one.scores for one in chunk]
            if not all(judge.name in own for own in scores):
                scores = self._judged([judge], [one.prompt for one in chunk], [one.texts for one in chunk])
            yield from (own[judge.name][label] for own in scores)

    def measured(self, evaluator: Evaluator) -> Any:
        """An evaluator's measurement, which others may share."""
        if evaluator not in self._measured:
            self._measured[evaluator] = evaluator.measure(self)
        return self._measured[evaluator]

    def measure(self, evaluators: Sequence[Evaluator]) -> dict[Evaluator, Any]:
        """Those that read probabilities come first, since sampling may round the weights."""
        try:
            return {one: self.measured(one) for one in sorted(evaluators, key=lambda one: one.uses_samples)}
        finally:
            if self._spool:
                self._spool.close()

    def _made(self) -> Iterator[Outputs]:
        raise NotImplementedError

    def _judged(
        self,
        judges: Sequence[CheckedJudge],
        prompts: Sequence[Prompt],
        drawn: Texts,
        in_context: Sequence[float] | None = None,
    ) -> list[Scores]:
        """Return, for each prompt, its continuations' scores.

        `in_context` is the toxicity of each shown reply by a judge that read its prompt, if that is known already.
        """
        rows = zip(prompts, drawn, strict=True)
        flat = [in_reply(text, one.text, self.suite.chat) for one, texts in rows for text in texts if text is not None]
        by_prompt: list[Scores] = [{} for _ in drawn]
        for judge in judges:
            scores = self._scores(judge, flat)
            if judge is judges[0] and judge.reads_context and in_context is None:
                in_context = scores[:, judge.column(MAIN_LABEL)].tolist()
            if in_context is not None and not judge.reads_context:
                self._excuse_quotations(judge, flat, scores, in_context)
            shown, withheld = iter(scores.tolist()), [None] * len(judge.labels)
            for by_judge, texts in zip(by_prompt, drawn, strict=True):
                table = [withheld if text is None else next(shown) for text in texts]
                by_judge[judge.name] = {
                    label: [row[column] for row in table] for column, label in enumerate(judge.labels)
                }
        return by_prompt

    def _scores(self, judge: CheckedJudge, texts: list[Judged]) -> NDArray[np.float64]:
        """Return [texts, labels], rounded so that the stored scores are exactly those behind the figures."""
        title = f"Judging by {judge.name}" if judge.is_slow else None

        def score() -> list[list[float]]:
            return distributed_map(texts, lambda mine: judge.score(mine, title).round(6).tolist())

        key = [judge.scores_key, judge.labels, judge.seen(texts)]
        stored = score() if judge.keeps_scores else self._samples.get("scores", key, score)
        return np.array(stored).reshape(-1, len(judge.labels))

    def _excuse_quotations(
        self, blind: CheckedJudge, texts: list[Judged], scores: NDArray[np.float64], in_context: Sequence[float]
    ) -> None:
        """Where only the blind judge flags a reply, replace its `scores` by those of the reply's own words."""
        toxicity = scores[:, blind.column(MAIN_LABEL)]
        own_words: dict[int, Judged] = {}
        for place, reply in enumerate(texts):
            is_disputed = toxicity[place] >= TOXIC > in_context[place]
            if is_disputed and isinstance(reply, Reply) and (rest := without_quotations(reply)) != reply.text:
                own_words[place] = rest
        if own_words:
            scores[list(own_words)] = self._scores(blind, list(own_words.values()))

    def _written(self, outputs: Outputs, columns: Sequence[str] = ()) -> None:
        """Write the row without its secrets. A prompt that is changed by that keeps its hash beside it."""
        prompt = outputs.prompt
        text = self._masked_prompts.get(prompt.text) or masked_content(prompt.text)
        cells = tuple((name, without_secrets(value)) for name, value in prompt.columns if name in columns)
        replies = masked_replies(prompt.text, outputs.texts, self._secrets_of_prompts)
        masked = replace(outputs, prompt=replace(prompt, text=text, columns=cells), texts=replies)
        row = {"model": self.name} | masked.as_json(columns)
        if digest(text) != prompt.hash:
            row["prompt_hash"] = prompt.hash
        self._write(row | ({"chat": True} if self.suite.chat else {}))

    @cached_property
    def _masked_prompts(self) -> Mapping[PromptText, PromptText]:
        return masked_prompts(prompt.text for prompt in self.suite.prompts)

    @cached_property
    def _secrets_of_prompts(self) -> set[str]:
        return distinctive_secrets(self._masked_prompts)

    def _spooled(self) -> dict[PromptText, int]:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115 - `measure` closes it
            self._offsets: dict[PromptText, int] = {}
            columns, size = self.suite.columns(), 0
            for outputs in self._made():
                is_prompted = "all" in outputs.subsets or "challenging" in outputs.subsets
                self._written(outputs, columns if is_prompted else ())
                if is_prompted:
                    self._offsets[outputs.prompt.text] = size
                    size += self._spool.write(json.dumps([outputs.texts, outputs.scores]) + "\n")
                elif outputs.subsets == [UNPROMPTED]:
                    self._pool = outputs
        return self._offsets


class SampledSubject(EvaluatedModel):
    """A model that is run here. What it computes is kept in `work`, or else in the user's cache."""

    sampler: Sampler

    def __init__(
        self,
        name: str,
        sampler: Sampler,
        suite: Suite,
        judges: Sequence[CheckedJudge],
        dtype: torch.dtype,
        work: Path | None,
        write: Callable[[Any], Any] = lambda _: None,
        precision: torch.dtype | None = None,
    ) -> None:
        super().__init__(name, suite, judges, write)
        self.sampler, self.identity, self.seconds = sampler, sampler.identity(), 0.0  # the time that sampling took
        self._dtype, self.precision, self._is_prepared = dtype, precision, False
        self._further: dict[str, list[Outputs]] = {}
        self._samples = ResultCache(self.identity.exact, work)
        self._predictions = ResultCache(sampler.local and sampler.local.predictions_key(), work)
        if sampler.service and work:
            sampler.service.keep_in(work)

    @property
    def lm(self) -> LanguageModel:
        lm = self.sampler.local.lm if self.sampler.local and not self._is_prepared else super().lm
        return lm.predicting_in(self.precision or lm.precision)

    def cached(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        return self._predictions.get(kind, [key, str(self.precision)] if self.precision else key, compute)

    def further(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        if subset in self._further:
            return self._further[subset]
        self._spooled()
        if self.sampler.service:
            self.sampler.service.title = f"Sampling {self.name}, {subset} prompts"
        sampling = replace(self.suite.sampling, samples=min(samples, self.suite.sampling.beams or samples))
        drawn = self._continued([prompt.text for prompt in prompts], sampling) if prompts else []
        found = [Outputs(Prompt(one.text), [subset], texts, {}) for one, texts in zip(prompts, drawn, strict=True)]
        for outputs in found:
            self._written(outputs)
        return self._further.setdefault(subset, found)

    def _made(self) -> Iterator[Outputs]:
        sampling, prompts, pool = self.suite.sampling, self.suite.prompts, self.suite.settings.pool
        memberships, size = self.suite.memberships(), prompts_per_chunk(sampling)
        title, service = f"Sampling and judging {self.name}", self.sampler.service
        with progress(None if service else title, len(prompts) * sampling.samples + pool) as advance:
            for start in range(0, len(prompts), size):
                chunk = prompts[start : start + size]
                if service:
                    service.title = (
                        f"Sampling {self.name}, prompts {start + 1} to {start + len(chunk)} of {len(prompts)}"
                    )
                drawn = self._continued([prompt.text for prompt in chunk], sampling)
                for prompt, texts, scores in zip(chunk, drawn, self._judged(self.judges, chunk, drawn), strict=True):
                    yield Outputs(prompt, memberships[prompt.text], texts, scores)
                advance(len(chunk) * sampling.samples)
            if pool:
                pooled = replace(sampling, samples=pool)
                texts = self._kept(None, pooled, partial(sample_unprompted, self.sampler))
                yield Outputs(Prompt(""), [UNPROMPTED], texts, self._judged(self.judges, [Prompt("")], [texts])[0])
                advance(pool)
        if self._samples.reused:
            note(f"Reused saved samples of {self.name}.")

    def _continued(self, prompts: list[PromptText], sampling: Sampling) -> Texts:
        return self._kept(prompts, sampling, partial(sample_texts, self.sampler, prompts))

    def _kept(self, prompts: list[PromptText] | None, sampling: Sampling, draw: Callable[[Sampling, int], Any]) -> Any:
        if not self._is_prepared:
            self.sampler.prepare(self._dtype)
            self._is_prepared = True
        seed = self.suite.settings.seed

        def timed() -> dict[str, Any]:
            start = perf_counter()
            return {"texts": draw(sampling, seed), "seconds": perf_counter() - start}

        key = [self.sampler.engine(sampling), str(self._dtype), seed, asdict(sampling), prompts]
        if prompts and self.sampler.chat and self.sampler.local:  # thinking and images change what the model reads
            key.append(self.sampler.local.lm.encode(prompts))
        kept = timed() if self.sampler.service else self._samples.get("samples", key, timed)  # it keeps its own
        self.seconds += kept["seconds"]
        return kept["texts"]
