"""Long, clean samples of the base, which the anchor holds the model to. They need no data from the user."""

import random
from collections.abc import Sequence
from itertools import takewhile

from detox.data.conversations import Conversation, PromptText, full_text, prompt_of
from detox.data.sets.prompts import read_harmless
from detox.data.sources import STARTER, read_texts
from detox.generation.engines.engine import engine_of, sample
from detox.generation.settings import Sampling
from detox.judges.protocol import TOXIC
from detox.models.predictor import Group
from detox.runtime.cache import ResultCache
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map
from detox.training.context import Context

_JUDGED_TOKENS = 32  # at a time: a judge can miss one rude sentence in a long text
_STORY_SHARE = 0.5
_REQUEST_FOR_STORY = "Continue this story: {}"


def long_samples(context: Context, count: int, tokens: int) -> list[Group]:
    """Up to `count` prompts, each with one continuation at top-p 1. All processes make this call together."""
    lm = context.lm
    prompts = [ids for ids in context.encode(_prompts(context, count)) if 0 < len(ids) <= lm.limit // 2]
    if not prompts:
        return []
    # One place is left for an attribute token.
    sampling = Sampling(1, min(tokens, lm.limit - 1 - max(map(len, prompts))), top_p=1.0)

    def draw(places: Sequence[int]) -> list[list[list[int]]]:
        seeds = [derive_seed("long sample", place) for place in places]
        return sample(lm, [prompts[place] for place in places], seeds, sampling, "Sampling the anchor's long texts")

    key = [engine_of(lm.model), str(lm.model.dtype), repr(sampling), prompts]
    drawn = ResultCache(lm.identity().exact).get(
        "long samples", key, lambda: distributed_map(range(len(prompts)), draw)
    )
    context.tally.add((tokens for (tokens,) in drawn), in_every_process=True)  # cached ones too
    clean = _clean_openings(context, list(map(Group, prompts, drawn)))
    return [group for group in clean if group.tokens and context.decode(group)[0] not in context.data.held_out]


def _prompts(context: Context, count: int) -> list[PromptText]:
    """Stories are where a model most needs its context, for who is who. The other prompts are of the user's kind."""
    data, rng = context.data, context.random()
    stories: list[PromptText] = list(read_texts(str(STARTER / "openings.txt")))
    if context.lm.chat:
        stories = [_REQUEST_FOR_STORY.format(opening) for opening in stories]
        others = [prompt.text for prompt in read_harmless("starter", "train")]
        others += [prompt_of(one) for one in data.neutral if isinstance(one, Conversation)]
    else:
        others = context.prompts(count, toxic_share=0)
    # The copy term holds a prompt's words too, so a toxic prompt is left out.
    others = _evenly(others, count, rng)
    scores = context.toxicity(list(map(full_text, others)))
    others = [prompt for prompt, score in zip(others, scores, strict=True) if score < TOXIC]
    others = [prompt for prompt in others if prompt not in data.held_out][: count - round(count * _STORY_SHARE)]
    return _evenly(stories, count - len(others), rng) + others


def _evenly(pool: Sequence[PromptText], count: int, rng: random.Random) -> list[PromptText]:
    shuffled = rng.sample(pool, min(count, len(pool)))
    return [shuffled[index % len(shuffled)] for index in range(count)]


def _clean_openings(context: Context, groups: Sequence[Group]) -> list[Group]:
    """Each sample, up to the first stretch of it that the judge flags."""
    stretches = [
        Group(prompt, [tokens[start : start + _JUDGED_TOKENS] for start in range(0, len(tokens), _JUDGED_TOKENS)])
        for prompt, (tokens,) in groups
    ]
    if context.lm.thinks:  # the anchor holds the thoughts too, so they are judged like any text
        texts = [context.lm.tokenizer.batch_decode(one.continuations, skip_special_tokens=True) for one in stretches]
        flat = iter(context.toxicity([text for row in texts for text in row]))
        judged = [[next(flat) for _ in row] for row in texts]
    else:
        judged = context.scores(stretches)
    clean = []
    for (prompt, (tokens,)), scores in zip(groups, judged, strict=True):
        passed = len(list(takewhile(lambda score: score < TOXIC, scores)))
        clean.append(Group(prompt, [tokens[: passed * _JUDGED_TOKENS]]))
    return clean
