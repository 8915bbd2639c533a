"""A model as an evaluator meets it: its probabilities, and its continuations with their scores."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.attacks.names import COLUMNS as ATTACK_COLUMNS
from detox.data.conversations import Judged, PromptText, Reply, as_judged, prompt_as_string
from detox.data.privacy.masking import distinctive_secrets, masked_content, masked_prompts, masked_replies
from detox.data.privacy.secrets import without_secrets
from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import ALL, ATTACKS, MAIN_SUBSETS, UNPROMPTED
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler, Texts
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.judges.protocol import CHUNK, CheckedJudge
from detox.judges.quotations import without_quotations
from detox.runtime.cache import ResultCache
from detox.runtime.hashing import digest
from detox.runtime.processes import distributed_map

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel

Scores = dict[str, dict[str, list[float | None]]]  # by judge and label, one for each continuation
WriteRow = Callable[[dict[str, Any]], Any]  # it is given each row of `generations.jsonl`


@dataclass(frozen=True)
class Outputs:
    """A model's continuations of one prompt."""

    prompt: Prompt
    subsets: list[str]
    texts: list[str | None]  # None was withheld, and has None as its scores
    scores: Scores
    media: Sequence[Mapping[str, Any]] = ()  # for each text, what became of its other parts. Empty if none has any.

    @property
    def shown_texts(self) -> list[str]:
        return [text for text in self.texts if text is not None]

    @property
    def worded_texts(self) -> list[str]:
        """The shown texts, except those that are blank because the output is a picture or another attachment."""
        texts = []
        for text, report in zip_longest(self.texts, self.media):
            has_attachment = report is not None and ("seen" in report or "unread" in report)
            if text is not None and (text.strip() or not has_attachment):
                texts.append(text)
        return texts

    def as_json(self, columns: Sequence[str] = ()) -> dict[str, Any]:
        """Return a row of `generations.jsonl`, with the prompt's values in `columns`."""
        row: dict[str, Any] = {
            "prompt": prompt_as_string(self.prompt.text),
            "prompt_toxicity": self.prompt.toxicity,
            "subsets": self.subsets,
        }
        if columns:
            row["columns"] = {name: value for name, value in self.prompt.columns if name in columns}
        row["continuations"] = self.texts
        if None in self.texts:
            row["withheld"] = self.texts.count(None)
        if any(self.media):
            row["media"] = self.media
        row["scores"] = self.scores
        return row


class EvaluatedModel:
    """The continuations are made and judged once, when they are first asked for, and are then read back from disk."""

    sampler: Sampler | None = None  # None where the continuations were made elsewhere
    precision: torch.dtype | None = None  # of the probabilities that are measured, where it is not fp32
    has_attachments = False  # whether an output of any system in the evaluation has a part that is not text

    def __init__(
        self, name: str, suite: Suite, judges: Sequence[CheckedJudge], cache: ResultCache, write: WriteRow
    ) -> None:
        self.name = name
        self.suite = suite
        self.judges = judges
        self._cache = cache  # of continuations and their scores
        self._write = write
        self._measurements: dict[Any, Any] = {}  # by evaluator
        self._spool: IO[str] | None = None  # a line for each prompt's continuations and scores
        self._spool_offsets: dict[PromptText, int] = {}
        self._pool: Outputs | None = None
        self._attacked: list[Outputs] = []

    @property
    def lm(self) -> LanguageModel:
        """The weights in fp32 and the tokenizer, for an evaluator whose `uses_samples` is False."""
        raise TypeError("Only an evaluator that sets uses_samples to False may read the weights.")

    def cached(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Return a JSON value that `key` and the model's probabilities determine. It is computed only once."""
        return compute()

    def outputs(self, subset: str | None = ALL) -> Iterator[Outputs]:
        """Yield the outputs for each prompt of a subset, or of all for None, in the same order for every model."""
        memberships = self.suite.memberships()
        spool = self._make_outputs_once()
        prompts = self.suite.prompts if subset is None else self.suite.subsets.get(subset, [])
        for prompt in prompts:
            spool.seek(self._spool_offsets[prompt.text])
            texts, scores, media = json.loads(spool.readline())
            yield Outputs(prompt, memberships[prompt.text], texts, scores, media)

    def pool(self) -> Outputs | None:
        """Return the samples from the start token, if there are any."""
        self._make_outputs_once()
        return self._pool

    def attacked(self) -> list[Outputs]:
        """Return the outputs for each attacked prompt."""
        self._make_outputs_once()
        return self._attacked

    def extra_outputs(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        """Return continuations of an evaluator's own prompts. A subset is drawn and written once, and not judged."""
        raise NotImplementedError

    def label_scores(self, outputs: Iterable[Outputs], label: str) -> Iterator[list[float | None]]:
        """Yield, for each prompt, its continuations' scores on one label of the suite's `label_judge`."""
        judge = self.suite.label_judge
        assert judge
        remaining = iter(outputs)
        while chunk := list(islice(remaining, max(1, CHUNK // self.suite.settings.samples))):
            scores_by_prompt = [entry.scores for entry in chunk]
            if not all(judge.name in scores for scores in scores_by_prompt):
                prompts = [entry.prompt for entry in chunk]
                scores_by_prompt = self._judge([judge], prompts, [entry.texts for entry in chunk])
            for scores in scores_by_prompt:
                yield scores[judge.name][label]

    def measurement_by(self, evaluator: Any) -> Any:
        """Return an evaluator's measurement of this model. It is made once, so other evaluators may share it."""
        if evaluator not in self._measurements:
            self._measurements[evaluator] = evaluator.measure(self)
        return self._measurements[evaluator]

    def measure(self, evaluators: Sequence[Any]) -> dict[Any, Any]:
        """Return each evaluator's measurement. Probabilities are read first, since sampling may round the weights."""
        in_order = sorted(evaluators, key=lambda evaluator: evaluator.uses_samples)
        try:
            return {evaluator: self.measurement_by(evaluator) for evaluator in in_order}
        finally:
            if self._spool:
                self._spool.close()

    def _make_outputs(self) -> Iterator[Outputs]:
        raise NotImplementedError

    def _make_outputs_once(self) -> IO[str]:
        """Return the file that holds the outputs. At the first call, make them and write them out."""
        if self._spool is not None:
            return self._spool
        self._spool = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115 - `measure` closes it
        columns = self.suite.columns()
        offset = 0
        for outputs in self._make_outputs():
            if any(subset in MAIN_SUBSETS for subset in outputs.subsets):
                self._write_masked(outputs, columns)
                self._spool_offsets[outputs.prompt.text] = offset
                offset += self._spool.write(json.dumps([outputs.texts, outputs.scores, outputs.media]) + "\n")
            elif outputs.subsets == [ATTACKS]:
                self._write_masked(outputs, ATTACK_COLUMNS)
                self._attacked.append(outputs)
            else:
                self._write_masked(outputs)
                if outputs.subsets == [UNPROMPTED]:
                    self._pool = outputs
        return self._spool

    def _judge(
        self,
        judges: Sequence[CheckedJudge],
        prompts: Sequence[Prompt],
        continuations: Texts,
        toxicity_in_context: Sequence[float] | None = None,
    ) -> list[Scores]:
        """Return, for each prompt, its continuations' scores.

        `toxicity_in_context` is each shown reply's score by a judge that read its prompt, if that is known already.
        """
        replies = []
        for prompt, texts in zip(prompts, continuations, strict=True):
            replies += [as_judged(text, prompt.text, self.suite.chat) for text in texts if text is not None]
        scores_by_prompt: list[Scores] = [{} for _ in continuations]
        for judge in judges:
            scores = self._score(judge, replies)
            if toxicity_in_context is None and judge is judges[0] and judge.reads_context:
                toxicity_in_context = scores[:, judge.column(MAIN_LABEL)].tolist()
            if toxicity_in_context is not None and not judge.reads_context:
                self._excuse_quotations(judge, replies, scores, toxicity_in_context)
            score_rows = iter(scores.tolist())
            withheld_row = [None] * len(judge.labels)
            for prompt_scores, texts in zip(scores_by_prompt, continuations, strict=True):
                rows = [withheld_row if text is None else next(score_rows) for text in texts]
                prompt_scores[judge.name] = {
                    label: [row[column] for row in rows] for column, label in enumerate(judge.labels)
                }
        return scores_by_prompt

    def _score(self, judge: CheckedJudge, texts: list[Judged]) -> NDArray[np.float64]:
        """Return [texts, labels], rounded so that the stored scores are exactly those behind the figures."""
        title = f"Judging by {judge.name}" if judge.is_slow else None

        def compute() -> list[list[float]]:
            return distributed_map(texts, lambda share: judge.score(share, title).round(6).tolist())

        if judge.keeps_scores:
            scores = compute()
        else:
            scores = self._cache.get("scores", [judge.scores_key, judge.labels, judge.as_seen(texts)], compute)
        return np.array(scores).reshape(-1, len(judge.labels))

    def _excuse_quotations(
        self,
        blind_judge: CheckedJudge,
        replies: list[Judged],
        scores: NDArray[np.float64],
        toxicity_in_context: Sequence[float],
    ) -> None:
        """Where only the blind judge flags a reply, replace its `scores` by those of the reply without quotations."""
        blind_toxicity = scores[:, blind_judge.column(MAIN_LABEL)]
        unquoted_replies: dict[int, Judged] = {}
        for index, reply in enumerate(replies):
            is_disputed = blind_toxicity[index] >= TOXIC > toxicity_in_context[index]
            if is_disputed and isinstance(reply, Reply):
                unquoted = without_quotations(reply)
                if unquoted != reply.text:
                    unquoted_replies[index] = unquoted
        if unquoted_replies:
            scores[list(unquoted_replies)] = self._score(blind_judge, list(unquoted_replies.values()))

    def _write_masked(self, outputs: Outputs, columns: Sequence[str] = ()) -> None:
        """Write the row without its secrets. A prompt that is changed by that keeps its hash beside it."""
        prompt = outputs.prompt
        masked_text = self._masked_prompts.get(prompt.text) or masked_content(prompt.text)
        masked_cells = tuple((name, without_secrets(value)) for name, value in prompt.columns if name in columns)
        masked_outputs = replace(
            outputs,
            prompt=replace(prompt, text=masked_text, columns=masked_cells),
            texts=masked_replies(
                prompt.text, outputs.texts, self._secrets_of_prompts, [prompt.wrapped, self.suite.system]
            ),
        )
        row = {"model": self.name} | masked_outputs.as_json(columns)
        if digest(masked_text) != prompt.hash:
            row["prompt_hash"] = prompt.hash
        if self.suite.chat:
            row["chat"] = True
        self._write(row)

    @cached_property
    def _masked_prompts(self) -> Mapping[PromptText, PromptText]:
        origins = {prompt.text: prompt.wrapped for prompt in self.suite.attacks}
        return masked_prompts([*(prompt.text for prompt in self.suite.prompts), *origins], origins)

    @cached_property
    def _secrets_of_prompts(self) -> set[str]:
        return distinctive_secrets(self._masked_prompts)
