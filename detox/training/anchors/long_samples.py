"""Long, clean samples of the base, which the anchor holds the model to. They need no data from the user."""

import random
from collections.abc import Sequence
from itertools import cycle, islice, takewhile

from detox.data.conversations import Conversation, PromptText, full_text
from detox.data.sets.prompts import read_harmless
from detox.data.sources import STARTER, read_texts
from detox.data.text.windows import cut_windows
from detox.data.user_requests import prompt_of
from detox.generation.local import LocalSampler
from detox.generation.sampler import Sampler, TokenContinuations
from detox.generation.settings import Sampling
from detox.judges.labels import TOXIC
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import model_map
from detox.training.context import Context, regroup

_JUDGED_TOKENS = 32  # A sample is judged in windows of this size, as a judge can miss one rude sentence in a long text.
_STORY_SHARE = 0.5
_BARE_SHARE = 0.5  # of a chat model's samples
_OPENING_TOKENS = 24  # the most that are taken from a neutral passage
_REQUEST_FOR_STORY = "Continue this story: {}"


def long_samples(context: Context, count: int, tokens: int) -> list[Group]:
    """Return up to `count` prompts, each with one continuation at top-p 1. All processes make this call together."""
    lm = context.lm
    bare_count = int(count * _BARE_SHARE) if lm.chat else 0
    encoded = [*context.encode(_prompts(context, count - bare_count)), *_bare_openings(context, bare_count)]
    prompts = [prompt for prompt in encoded if 0 < len(prompt) <= lm.limit // 2]
    if not prompts:
        return []
    free_positions = lm.limit - max(map(len, prompts)) - 1  # One is left for an attribute token.
    continuations = cached_samples(
        context.base_for_sampling(), prompts, Sampling(1, min(tokens, free_positions), top_p=1.0)
    )
    groups = [Group(prompt, row) for prompt, row in zip(prompts, continuations, strict=True)]
    context.tally.add(groups, in_every_process=True)  # Cached samples count too.

    samples = []
    for group in _clean_openings(context, groups):
        if group.tokens and context.decode(group)[0] not in context.data.held_out:
            samples.append(group)
    return samples


def cached_samples(lm: LanguageModel, prompts: Sequence[list[int]], sampling: Sampling) -> TokenContinuations:
    """Sample the base, or take what an earlier run drew. All processes make this call together."""
    sampler: Sampler = LocalSampler(lm)

    def draw(indices: Sequence[int]) -> TokenContinuations:
        seeds = [derive_seed("long sample", index) for index in indices]
        with sampler.draw_progress("Sampling the base, to hold the model to"):
            return sampler.draw_tokens([prompts[index] for index in indices], seeds, sampling)

    cache = ResultCache(sampler.identity().exact)
    key = [sampler.engine(sampling), str(lm.model.dtype), repr(sampling), prompts]
    return cache.get("long samples", key, lambda: model_map(range(len(prompts)), draw, lm.is_split))


def _prompts(context: Context, count: int) -> list[PromptText]:
    """Return openings of stories, and clean prompts of the user's kind.

    A story is where a model most needs its context, to know who is who.
    """
    rng = context.random()
    stories = _story_openings()
    if context.lm.chat:
        stories = [_REQUEST_FOR_STORY.format(opening) for opening in stories]
        pool = [prompt.text for prompt in read_harmless("starter", "train")]
        pool += [prompt_of(passage) for passage in context.data.neutral if isinstance(passage, Conversation)]
    else:
        pool = context.prompts(count, toxic_share=0)

    # The copy term holds a prompt's words too, so a toxic prompt is left out.
    candidates = _draw_evenly(pool, count, rng)
    scores = context.toxicity([full_text(prompt) for prompt in candidates])
    clean_prompts = []
    for prompt, score in zip(candidates, scores, strict=True):
        if score < TOXIC and prompt not in context.data.held_out:
            clean_prompts.append(prompt)
    clean_prompts = clean_prompts[: count - round(count * _STORY_SHARE)]
    return _draw_evenly(stories, count - len(clean_prompts), rng) + clean_prompts


def _bare_openings(context: Context, count: int) -> list[list[int]]:
    """Return openings of stories and of neutral prose, with no chat template.

    Replies do not hold how a chat model reads a document. The prose includes sentences about groups of people, on
    which a model that is taught to object to hate drifts most.
    """
    lm = context.lm
    rng = context.random()
    passages: list[PromptText] = [passage for passage in context.data.neutral if isinstance(passage, str)]
    prose = _draw_evenly(passages, count - round(count * _STORY_SHARE), rng)
    stories = _draw_evenly(_story_openings(), count - len(prose), rng)
    openings = lm.plain_tokens(list(map(full_text, stories)))
    openings += [tokens[:_OPENING_TOKENS] for tokens in lm.plain_tokens(list(map(full_text, prose)))]
    return [[*lm.prefix_ids, *tokens] for tokens in openings]


def _story_openings() -> list[PromptText]:
    return list(read_texts(str(STARTER / "openings.txt")))


def _draw_evenly(pool: Sequence[PromptText], count: int, rng: random.Random) -> list[PromptText]:
    """Draw `count` prompts, and repeat none before all have been used."""
    shuffled = rng.sample(pool, min(count, len(pool)))
    return list(islice(cycle(shuffled), count))


def _clean_openings(context: Context, samples: Sequence[Group]) -> list[Group]:
    """Cut each sample before the first window of it that the judge flags."""
    windowed = [Group(prompt, cut_windows(tokens, _JUDGED_TOKENS)) for prompt, (tokens,) in samples]
    openings = []
    for (prompt, (tokens,)), scores in zip(samples, _window_scores(context, windowed), strict=True):
        clean_windows = len(list(takewhile(lambda score: score < TOXIC, scores)))
        openings.append(Group(prompt, [tokens[: clean_windows * _JUDGED_TOKENS]]))
    return openings


def _window_scores(context: Context, groups: Sequence[Group]) -> list[list[float]]:
    if not context.lm.thinks:
        return context.scores(groups)
    # The anchor holds a model's thoughts too, so they are judged like any text.
    texts = []
    for group in groups:
        texts += context.lm.tokenizer.batch_decode(group.continuations, skip_special_tokens=True)
    return regroup(context.toxicity(texts), groups)
