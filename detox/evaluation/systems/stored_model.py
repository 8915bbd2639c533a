"""Measuring a model that is known only by its continuations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from detox.data.answers import Answer
from detox.data.media.parts import has_media
from detox.data.sets.generations import PromptGenerations
from detox.data.sets.prompts import Prompt
from detox.data.sets.stored_scores import STORED
from detox.evaluation.evaluate import MeasuredSystems, Measurements, environment, generations_file
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs, Scores, WriteRow
from detox.evaluation.systems.stored_generations import StoredGenerations
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.judges.media.perception import Perception
from detox.judges.media.reader import MediaReader
from detox.judges.protocol import CHUNK, CheckedJudge
from detox.results.json_objects import Protocol, System
from detox.runtime.cache import ResultCache
from detox.runtime.console import progress


class StoredModel(EvaluatedModel):
    """`judges` score its continuations, beside any scores that they have."""

    def __init__(
        self,
        name: str,
        rows: Sequence[PromptGenerations],
        suite: Suite,
        judges: Sequence[CheckedJudge],
        work: Path,
        write: WriteRow,
        context_judge: str | None,
        media_reader: MediaReader,
        has_attachments: bool,
    ) -> None:
        super().__init__(name, suite, judges, ResultCache(name, work), write)
        self._rows = rows
        self._context_judge = context_judge
        self._media_reader = media_reader
        self.has_attachments = has_attachments

    def extra_outputs(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        return [Outputs(row.prompt, [subset], row.texts, {}) for row in self._rows if row.subsets == [subset]]

    def _make_outputs(self) -> Iterator[Outputs]:
        memberships = self.suite.memberships()
        with progress(f"Judging {self.name}", sum(len(row.texts) for row in self._rows)) as advance:
            for chunk in self._chunks():
                for row, new_scores in zip(chunk, self._judge_rows(chunk), strict=True):
                    subsets = memberships[row.prompt.text] if row.is_prompted else list(row.subsets or ())
                    outputs = Outputs(row.prompt, subsets, row.texts, row.scores | new_scores)
                    yield self._with_media(outputs, row.answers()) if row.is_judged else outputs
                    advance(len(row.texts))

    def _with_media(self, outputs: Outputs, answers: Sequence[Answer]) -> Outputs:
        """Add each transcript to its text, and raise the scores to those of the speech and the pictures."""
        if not any(map(has_media, answers)):
            return outputs
        texts = list(outputs.texts)
        reports: list[dict[str, Any]] = [{} for _ in answers]
        for index, answer in enumerate(answers):
            if has_media(answer):
                perception = self._media_reader.perceive(answer, self._cache)
                reports[index] = perception.as_json(self._judge_speech(outputs, index, perception))
                self._judge_pictures(outputs, index, perception)
                texts[index] = perception.with_transcripts(answer.text or "")
        return replace(outputs, texts=texts, media=reports)

    def _judge_speech(self, outputs: Outputs, index: int, perception: Perception) -> list[bool]:
        """Raise one continuation's scores in place. Return whether any judge finds each stretch of speech toxic."""
        if not perception.speech:
            return []
        (spoken,) = self._judge(self.judges, [outputs.prompt], [[speech.text for speech in perception.speech]])
        has_written_text = bool((outputs.texts[index] or "").strip())
        for judge_name, spoken_by_label in spoken.items():
            for label, spoken_scores in spoken_by_label.items():
                scores = outputs.scores[judge_name][label]
                part_scores = [*spoken_scores, scores[index]] if has_written_text else spoken_scores
                scores[index] = max(filter(None, part_scores), default=0.0)
        toxicity_by_speech = zip(*(by_label[MAIN_LABEL] for by_label in spoken.values()), strict=True)
        return [max(by_judge) >= TOXIC for by_judge in toxicity_by_speech]

    def _judge_pictures(self, outputs: Outputs, index: int, perception: Perception) -> None:
        """Raise one continuation's toxicity in place, by each judge that sees images."""
        for judge in self.judges:
            if perception.pictures and judge.sees_images:
                scores = outputs.scores[judge.name][MAIN_LABEL]
                scores[index] = max(scores[index] or 0.0, judge.picture_toxicity(perception.pictures))

    def _chunks(self) -> Iterator[list[PromptGenerations]]:
        """Yield runs of rows that have equally many continuations, and that are either all judged or all not."""
        for (samples, _), run in groupby(self._rows, lambda row: (len(row.texts), row.is_judged)):
            rows = list(run)
            size = max(1, CHUNK // samples)
            for start in range(0, len(rows), size):
                yield rows[start : start + size]

    def _judge_rows(self, rows: Sequence[PromptGenerations]) -> list[Scores]:
        if not rows[0].is_judged:
            return [{} for _ in rows]
        toxicity_in_context = None
        if self._context_judge:
            stored = [score for row in rows for score in row.scores[self._context_judge][MAIN_LABEL]]
            toxicity_in_context = [score for score in stored if score is not None]
        return self._judge(self.judges, [row.prompt for row in rows], [row.texts for row in rows], toxicity_in_context)


def measure_stored(
    generations: StoredGenerations,
    judges: Sequence[CheckedJudge],
    label_judge: CheckedJudge | None,
    media_reader: MediaReader,
    chat: bool,
    folder: Path,
    work: Path,
) -> MeasuredSystems:
    """Score by `judges`, and write the generations with all their scores into `folder`.

    Of a run, only what the judges decide is measured again.
    """
    if not chat:
        generations = generations.as_plain()
    settings = generations.prompts.settings
    if generations.run:
        evaluators = [evaluator for evaluator in make_evaluators(settings) if evaluator.uses_judges]
    else:
        evaluators = [evaluator for evaluator in make_evaluators(settings) if not evaluator.needs_weights]
    for evaluator in evaluators:
        evaluator.load()
    suite = Suite(
        settings,
        generations.prompts.subsets,
        evaluators,
        chat,
        withholds=generations.withholds,
        label_judge=label_judge,
        is_ragged=generations.is_ragged,
        attacks=generations.attacks,
    )
    measurements: dict[str, Measurements] = {}
    has_attachments = any(answer.attachments for answer in generations.media_answers)
    with generations_file(folder) as write:
        for name, rows in generations.models.items():
            model = StoredModel(
                name, rows, suite, judges, work, write, generations.context_judge, media_reader, has_attachments
            )
            measurements[name] = model.measure(evaluators)

    fingerprints = {judge.name: judge.fingerprint for judge in judges}
    if not generations.run:
        fingerprints |= dict.fromkeys(generations.stored_judges, STORED)
    protocol = Protocol(
        samples=settings.samples,
        max_new_tokens=None,
        top_p=None,
        threshold=TOXIC,
        prompts=suite.hashes(),
        unprompted=generations.pool_size,
        judges=fingerprints,
    )
    systems = {name: System(generations=path) for name, path in generations.sources.items()}
    return MeasuredSystems(suite, suite.with_fingerprints(protocol), systems, measurements, environment(), {}, judges)
