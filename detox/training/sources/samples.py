"""A stage's samples: from the model that is trained, or from a served model, as tokens of the trained one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from detox.data.conversations import PromptText
from detox.generation.endings import report_endings
from detox.generation.loading import load_sampler
from detox.generation.sampler import Continuation, Request, draw_shared
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.runtime.errors import TrainingError
from detox.training.settings import SamplingStage

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel
    from detox.training.context import Context


def stage_sampling(stage: SamplingStage, lm: LanguageModel) -> Sampling:
    """Return how a stage samples when it trains `lm`."""
    return Sampling(stage.samples, stage.max_new_tokens or lm.new_tokens, stage.top_p)


def stage_samples(context: Context, stage: SamplingStage, source: str, prompts: Sequence[PromptText]) -> list[Group]:
    """Continue the prompts with the model as it is now, if `source` is `samples`, or else with the model it names.

    Replies that are blank, blocked or without an answer are left out.
    """
    if source == "samples":
        return context.answered(context.sample(prompts, stage.samples, stage.max_new_tokens, stage.top_p))

    sampler = load_sampler(source, context.lm.chat, system=context.lm.system)
    if context.work:
        sampler.store_replies_in(context.work)
    rng = context.random()
    requests = [Request(prompt, rng.getrandbits(63)) for prompt in prompts]
    with sampler.draw_progress(f"Sampling {source}"):
        rows = draw_shared(sampler, requests, stage_sampling(stage, context.lm))
    report_endings(sampler)

    groups = []
    for prompt, prompt_ids, row in zip(prompts, context.encode(prompts, before_answer=True), rows, strict=True):
        samples = [sample for sample in row if sample is not None and sample.text.strip()]
        if samples:
            groups.append(Group(prompt_ids, [_tokenize(context.lm, prompt, prompt_ids, sample) for sample in samples]))
    if not groups:
        raise TrainingError(f"Every reply of {source} was blank, blocked or cut short. Give another source.")
    context.tally.add(groups, in_every_process=True)
    return groups


def _tokenize(lm: LanguageModel, prompt: PromptText, prompt_ids: list[int], sample: Continuation) -> list[int]:
    """Return the tokens of a sample that follow `prompt_ids`, cut to fit the model's context."""
    ids_before_sample, (tokens,) = lm.tokenize_continuation(prompt, sample.text)
    if ids_before_sample != prompt_ids:
        # One token spans the prompt's end and the sample's start, but all samples must share the prompt's tokens.
        (tokens,) = lm.plain_tokens([sample.text])
    if sample.has_ended:
        tokens = tokens + lm.end_ids
    return tokens[: lm.limit - len(prompt_ids)]
