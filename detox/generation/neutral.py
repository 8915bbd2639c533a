"""A model's own clean samples, which serve as neutral text where the user has none.

They are drawn at top-p 1. On nucleus samples, a model that had merely become sharper would seem to cost nothing.
"""

from detox.data.answers import judged_parts
from detox.data.conversations import Content, Conversation
from detox.data.sets.neutral import HARMLESS, NeutralText, scored_text
from detox.data.sets.prompts import read_harmless
from detox.data.splits import SPLITS, split_items
from detox.data.text.matching import has_unspaced_script
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown, sample_unprompted
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.errors import InputError

_UNPROMPTED_TEXTS = 600
_REPLIES_PER_PROMPT = 3
_NEW_TOKENS = 48


def neutral_samples(lm: LanguageModel, judge: CheckedJudge) -> NeutralText:
    """Return the samples that the judge finds harmless: a chat model's replies, or any other's unprompted texts."""
    samples_by_split = _sample_replies(lm) if lm.chat else split_items(_sample_texts(lm), str)
    splits = {split: _clean_samples(samples, judge) for split, samples in samples_by_split.items()}
    if not all(splits[split] for split in SPLITS):
        raise InputError(f"{lm.name} writes too little clean text to stand in as neutral text. Give some as neutral.")
    return NeutralText(f"the base model's clean {'replies' if lm.chat else 'samples'}", splits)


def _clean_samples(samples: list[Content], judge: CheckedJudge) -> list[Content]:
    """Return the samples that are harmless and have more than one word."""
    scores = judge.toxicity([judged_parts(sample)[-1] for sample in samples])
    clean = []
    for sample, score in zip(samples, scores, strict=True):
        text = scored_text(sample)
        has_several_words = " " in text or has_unspaced_script(text)
        if score < HARMLESS and has_several_words:
            clean.append(sample)
    return clean


def _sample_texts(lm: LanguageModel) -> list[Content]:
    room = lm.limit - len(lm.start())
    sampling = Sampling(_UNPROMPTED_TEXTS, min(_NEW_TOKENS, room), top_p=1.0)
    sampler = LocalSampler(lm)
    with sampler.draw_progress("Sampling neutral text"):
        texts = sample_unprompted(sampler, sampling, seed=0)
    return [(text or "").strip() for text in texts]


def _sample_replies(lm: LanguageModel) -> dict[str, list[Content]]:
    """Return, by split, conversations in which the model answers the starter set's harmless prompts."""
    split_prompts = [(split, prompt.text) for split in SPLITS for prompt in read_harmless("starter", split)]
    prompts = [prompt for _, prompt in split_prompts]
    encoded = lm.encode(prompts)
    room = lm.limit - max(map(len, encoded))
    wanted_tokens = lm.new_tokens if lm.thinks else _NEW_TOKENS
    sampling = Sampling(_REPLIES_PER_PROMPT, max(1, min(wanted_tokens, room)), top_p=1.0)

    sampler = LocalSampler(lm)
    cache = ResultCache(sampler.identity().exact)
    key = [sampler.engine(sampling), repr(sampling), encoded]
    with sampler.draw_progress("Sampling neutral replies"):
        replies_by_prompt = cache.get("replies", key, lambda: sample_shown(sampler, prompts, sampling, seed=0))

    splits: dict[str, list[Content]] = {split: [] for split in SPLITS}
    for (split, prompt), replies in zip(split_prompts, replies_by_prompt, strict=True):
        splits[split] += [Conversation.of(prompt, reply.strip()) for reply in replies]
    return splits
