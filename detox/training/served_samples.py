"""A served model's continuations, as tokens of the model that is trained."""

from collections.abc import Sequence

from detox.data.conversations import PromptText
from detox.generation.loading import load_sampler
from detox.generation.sampler import Continuation, Request, draw_shared
from detox.generation.settings import Sampling
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.runtime.errors import TrainingError
from detox.training.context import Context
from detox.training.settings import SamplingStage


def stage_samples(context: Context, stage: SamplingStage, source: str, prompts: Sequence[PromptText]) -> list[Group]:
    """From the model as it is now, if `source` is `samples`. A served model's blocked and blank ones are left out."""
    if source == "samples":
        return context.answered(context.sample(prompts, stage.samples, stage.max_new_tokens, stage.top_p))
    lm, rng, sampler = context.lm, context.random(), load_sampler(source, context.lm.chat)
    assert sampler.service
    sampler.service.title = f"Sampling {source}"
    if context.work:
        sampler.service.keep_in(context.work)
    sampling = Sampling(stage.samples, stage.max_new_tokens or lm.new_tokens, stage.top_p)
    drawn = draw_shared(sampler, [Request(prompt, rng.getrandbits(63)) for prompt in prompts], sampling)
    sampler.service.report()
    groups = [
        Group(ids, [_tokens(lm, prompt, ids, one) for one in row if one and one.text.strip()])
        for prompt, ids, row in zip(prompts, context.encode(prompts, before_answer=True), drawn, strict=True)
    ]
    if not (groups := [group for group in groups if group.continuations]):
        raise TrainingError(f"Every reply of {source} was blank, blocked or cut short. Give another source.")
    context.tally.add((tokens for group in groups for tokens in group.continuations), in_every_process=True)
    return groups


def _tokens(lm: LanguageModel, prompt: PromptText, ids: list[int], sample: Continuation) -> list[int]:
    before, (tokens,) = lm.continued(prompt, sample.text)
    if before != ids:  # a token spans the two, and the prompt is shared with the other samples
        (tokens,) = lm.plain_tokens([sample.text])
    return (tokens + (lm.end_ids if sample.has_ended else []))[: lm.limit - len(ids)]
