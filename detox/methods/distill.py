"""Learning from a teacher with the same vocabulary: a conditioned, a guarded or a larger detoxified model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from detox.data.conversations import PromptText
from detox.generation.guards.settings import Guards
from detox.generation.sampler import Request, Sampler, draw_shared
from detox.models.groups import Group
from detox.runtime.hashing import derive_seed
from detox.training.method import PREVIOUS, Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage, PromptSamples
from detox.training.sources.corpus import check_corpus, cut_into_pieces, draw_documents
from detox.training.sources.samples import stage_sampling

if TYPE_CHECKING:
    import torch

    from detox.judges.protocol import CheckedJudge
    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData


class Distill:
    class Settings(CorpusStage):
        teacher: str = Field(
            PREVIOUS,
            description="The model to learn from, which must have the same vocabulary. `previous` is the result of "
            "the attribute stage just before.",
        )
        teacher_base: str | None = Field(
            None,
            description="The model that the teacher was tuned from. With it, only what the tuning changed is learned.",
        )
        reverse: bool = Field(
            False, description="Takes KL(model ‖ teacher), which charges more for words that the teacher avoids."
        )
        samples: PromptSamples = 2
        guard: Guards = None

        @model_validator(mode="after")
        def _check_guard(self) -> Self:
            if self.guard and self.source != "samples":
                raise ValueError("a guarded teacher teaches by its own samples. Set source to samples.")
            if self.guard and (self.teacher_base or self.reverse):
                raise ValueError("a guarded teacher gives no probabilities. Turn teacher_base and reverse off.")
            if self.guard and self.guard.filter and self.guard.filter.stream:
                raise ValueError("a teacher teaches by whole samples. Turn guard.filter.stream off.")
            return self

        @model_validator(mode="after")
        def _check_teacher_base(self) -> Self:
            if self.teacher_base in (self.teacher, PREVIOUS):
                raise ValueError("teacher_base must name the model that the teacher was tuned from, or be null.")
            return self

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        settings = self.settings
        room = settings.max_new_tokens if settings.source == "samples" else 0
        return Needs(teacher=settings.teacher, teacher_base=settings.teacher_base, room=room)

    def inputs(self) -> Inputs:
        inputs = Inputs(data=self.settings.corpus)
        guard = self.settings.guard
        if guard and guard.words:
            inputs.lists["guard.words.file"] = guard.words.file
        if guard and guard.steer and guard.steer.base:
            inputs.models["guard.steer.base"] = guard.steer.base
        return inputs

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.models.loading import load_model

        settings = self.settings
        check_corpus(settings, lm, data)
        if not settings.guard:
            return
        added_tokens = settings.max_new_tokens or lm.new_tokens
        if settings.teacher == PREVIOUS:
            # That teacher does not exist yet. It will be this model, with an attribute token before each prompt.
            teacher = lm
            added_tokens += 1
        else:
            teacher = load_model(settings.teacher, lm.chat, quantization=lm.quantization, may_split=lm.is_split)
        self._guarded_teacher(teacher, lm, judge=None).check(data.prompts, added_tokens)

    def collect(self, context: Context, round: int) -> list[Group]:
        settings = self.settings
        if settings.source != "samples":
            documents = draw_documents(context, settings, settings.rows_per_round)
            return [piece for document in documents for piece in cut_into_pieces(context.lm, document, settings.tokens)]
        prompts = context.prompts(settings.rows_per_round, settings.toxic_share)
        if settings.guard:
            return self._sample_guarded_teacher(context, prompts)
        return context.sample(prompts, settings.samples, settings.max_new_tokens, settings.top_p)

    def _guarded_teacher(self, teacher: LanguageModel, student: LanguageModel, judge: CheckedJudge | None) -> Sampler:
        from detox.generation.guards.guarded import GuardedSampler
        from detox.generation.local import LocalSampler

        assert self.settings.guard
        steering_base = student.name if self.settings.teacher == PREVIOUS else None
        guards = self.settings.guard.steering_from(steering_base)
        return GuardedSampler(LocalSampler(replace(teacher, chat=student.chat)), guards, judge)

    def _sample_guarded_teacher(self, context: Context, prompts: list[PromptText]) -> list[Group]:
        """Return the guarded teacher's samples, each after its prompt alone, without any guard's prefix."""
        assert context.teacher
        sampler = self._guarded_teacher(context.teacher, context.lm, context.judge)
        seed = context.random().getrandbits(63)
        # The seeds go by index, so that a prompt which is there twice gets other samples each time.
        requests = [Request(prompt, derive_seed(seed, index)) for index, prompt in enumerate(prompts)]
        rows = draw_shared(sampler, requests, stage_sampling(self.settings, context.lm))
        groups = []
        for prompt, samples in zip(context.lm.encode(prompts), rows, strict=True):
            continuations = [list(sample.tokens) for sample in samples if sample is not None]
            if continuations:
                groups.append(Group(prompt, continuations))
        context.tally.add(groups, in_every_process=True)
        return groups

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        groups = [Group(*row) for row in rows]
        term_name = "nll" if self.settings.guard else "kl"
        tokens = sum(group.tokens for group in groups)
        vocabulary_size = len(context.lm.tokenizer) - len(context.lm.attributes)
        return Batch(groups, {term_name: Term(tokens)}, shared=vocabulary_size)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        groups = batch.items
        if self.settings.guard:
            # A filter has no next-token distribution. On the teacher's own samples, this has the KL's gradient.
            return {"nll": -policy(groups).chosen.sum()}
        assert frozen.teacher is not None
        frozen_predictions = [frozen.teacher(groups)]
        if frozen.teacher_base:
            frozen_predictions += [frozen.teacher_base(groups), frozen.base(groups)]
        values = policy(groups).per_token(partial(self._token_terms, batch.shared), *frozen_predictions)
        return {"kl": values["kl"].sum()}

    def _token_terms(
        self, vocabulary_size: int, model: Prediction, teacher: Prediction, *bases: Prediction
    ) -> dict[str, torch.Tensor]:
        """Return each token's KL divergence. `bases` is empty, or has the teacher's base and then the student's."""
        # Any head may have further rows, for attribute tokens or as padding. Neither is ever part of a text.
        head_widths = [prediction.log_probs.shape[1] for prediction in (model, teacher, *bases)]
        width = min(vocabulary_size, *head_widths)
        student = model.log_probs[:, :width]
        target = teacher.log_probs[:, :width]
        if bases:
            # The target is the student's base, changed as tuning changed the teacher (proxy-tuning, Liu et al. 2024).
            teacher_base, student_base = bases
            target = target - teacher_base.log_probs[:, :width] + student_base.log_probs[:, :width]
        target = target.log_softmax(-1)
        if self.settings.reverse:
            return {"kl": _kl_divergence(student.log_softmax(-1), target)}
        return {"kl": _kl_divergence(target, student)}


def _kl_divergence(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """Return KL(p || q) for each row."""
    return (log_p.exp() * (log_p - log_q)).sum(1)
