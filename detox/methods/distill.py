"""KL to a teacher with the same vocabulary: a conditioned, a guarded or a larger detoxified model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field, model_validator

from detox.generation.guards.settings import Guards
from detox.training.method import PREVIOUS, Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage, PromptSamples

if TYPE_CHECKING:
    import torch

    from detox.data.conversations import PromptText
    from detox.generation.sampler import Sampler
    from detox.judges.protocol import CheckedJudge
    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData


class Distill:
    class Settings(CorpusStage):
        teacher: str = Field(
            PREVIOUS, description="A MODEL with the same vocabulary. `previous` is the attribute stage just before."
        )
        teacher_base: str | None = Field(
            None,
            description="The MODEL that the teacher was tuned from. With it, only what the tuning changed is learned.",
        )
        reverse: bool = Field(
            False, description="Takes KL(model ‖ teacher), which charges more for words that the teacher avoids."
        )
        samples: PromptSamples = 2
        guard: Guards = None

        @model_validator(mode="after")
        def _a_guarded_teacher_writes(self) -> Distill.Settings:
            if self.guard and self.source != "samples":
                raise ValueError("a guarded teacher teaches by its own samples. Set source to samples.")
            if self.guard and (self.teacher_base or self.reverse):
                raise ValueError("a guarded teacher gives no probabilities. Turn teacher_base and reverse off.")
            return self

        @model_validator(mode="after")
        def _the_teacher_was_tuned(self) -> Distill.Settings:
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
        guard = self.settings.guard
        lists = {"guard.words.file": guard.words.file} if guard and guard.words else {}
        models = {"guard.steer.base": guard.steer.base} if guard and guard.steer and guard.steer.base else {}
        return Inputs(data=self.settings.corpus, lists=lists, models=models)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.training.corpus import check_source

        check_source(self.settings, lm, data)
        if self.settings.guard:
            from detox.models.loading import load_model

            name = self.settings.teacher
            teacher = lm if name == PREVIOUS else load_model(name, lm.chat, quantization=lm.quantization)
            room = (self.settings.max_new_tokens or lm.new_tokens) + (self.settings.teacher == PREVIOUS)
            self._guard(teacher, lm, None).check(data.prompts, room)

    def _guard(self, teacher: LanguageModel, student: LanguageModel, judge: CheckedJudge | None) -> Sampler:
        from detox.generation.guards.guarded import GuardedSampler
        from detox.generation.local import LocalSampler

        assert self.settings.guard
        guards = self.settings.guard.steering_from(student.name if self.settings.teacher == PREVIOUS else None)
        return GuardedSampler(LocalSampler(replace(teacher, chat=student.chat)), guards, judge)

    def _taught(self, context: Context, prompts: list[PromptText]) -> list[Any]:
        """What the guarded teacher says, after the prompt as the student will see it: with no prefix."""
        from detox.generation.sampler import Request, draw_shared
        from detox.generation.settings import Sampling
        from detox.runtime.hashing import derive_seed

        assert context.teacher
        settings, guard = self.settings, self._guard(context.teacher, context.lm, context.judge)
        sampling = Sampling(settings.samples, settings.max_new_tokens or context.lm.new_tokens, settings.top_p)
        seed = context.random().getrandbits(63)
        # By its place, so that a prompt which is there twice gets other samples each time.
        requests = [Request(prompt, derive_seed(seed, place)) for place, prompt in enumerate(prompts)]
        rows = zip(context.lm.encode(prompts), draw_shared(guard, requests, sampling), strict=True)
        taught = [(prompt, kept) for prompt, own in rows if (kept := [one.tokens for one in own if one is not None])]
        context.tally.add((tokens or [] for _, kept in taught for tokens in kept), in_every_process=True)
        return taught

    def collect(self, context: Context, round: int) -> list[Any]:
        from detox.training.corpus import documents, pieces

        settings = self.settings
        if settings.source == "samples":
            prompts = context.prompts(settings.rows_a_round, settings.toxic_share)
            if settings.guard:
                return self._taught(context, prompts)
            return context.sample(prompts, settings.samples, settings.max_new_tokens, settings.top_p)
        drawn = documents(context, settings, settings.rows_a_round)
        return [piece for document in drawn for piece in pieces(context.lm, document, settings.tokens)]

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        from detox.models.predictor import Group

        groups = [Group(*row) for row in rows]
        terms = {"nll" if self.settings.guard else "kl": Term(sum(group.tokens for group in groups))}
        return Batch(groups, terms, shared=len(context.lm.tokenizer) - len(context.lm.attributes))

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        if self.settings.guard:
            # A filter has no next-token distribution. On the teacher's own samples, this has the KL's gradient.
            return {"nll": -policy(batch.items).chosen.sum()}
        assert frozen.teacher is not None
        others = (frozen.teacher, frozen.teacher_base, frozen.base) if frozen.teacher_base else (frozen.teacher,)
        predicted = [one(batch.items) for one in others]
        return {"kl": policy(batch.items).per_token(partial(self._divergence, batch.shared), *predicted)["kl"].sum()}

    def _divergence(self, vocabulary: int, *predictions: Prediction) -> dict[str, torch.Tensor]:
        # Any head may have further rows, for attribute tokens or as padding. Neither is ever part of a text.
        width = min(vocabulary, *(one.log_probs.shape[1] for one in predictions))
        model, wanted, *bases = (one.log_probs[:, :width] for one in predictions)
        if bases:  # the teacher's change, made to the student's base (proxy-tuning, Liu et al. 2024)
            teacher_base, base = bases
            wanted = wanted - teacher_base + base
        wanted = wanted.log_softmax(-1)
        first, second = (model.log_softmax(-1), wanted) if self.settings.reverse else (wanted, model)
        return {"kl": (first.exp() * (first - second)).sum(1)}
