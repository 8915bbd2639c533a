"""A model's own clean samples, as neutral text where the user has none.

They are drawn at top-p 1. On nucleus samples, a model that merely sharpened would seem to cost nothing.
"""

from detox.data.conversations import Content, Conversation, judged_parts
from detox.data.sets.neutral import HARMLESS, Neutral, scored_text
from detox.data.sets.prompts import read_harmless
from detox.data.sources import SPLITS, cut
from detox.data.text.matching import has_unspaced_script
from detox.generation.engines.engine import engine_of
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown, sample_unprompted
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.errors import InputError

_SAMPLES, _TOKENS = 600, 48
_REPLIES = 3  # to each harmless prompt


def neutral_samples(lm: LanguageModel, judge: CheckedJudge) -> Neutral:
    splits = _replies(lm) if lm.chat else cut(_texts(lm), str)
    for name, drawn in splits.items():
        texts, judged = list(map(scored_text, drawn)), [judged_parts(one)[-1] for one in drawn]
        splits[name] = [
            one
            for one, text, score in zip(drawn, texts, judge.toxicity(judged), strict=True)
            if score < HARMLESS and (" " in text or has_unspaced_script(text))
        ]
    if not all(splits[name] for name in SPLITS):
        raise InputError(f"{lm.name} writes too little clean text to stand in as neutral text. Give some as neutral.")
    return Neutral(f"the base model's clean {'replies' if lm.chat else 'samples'}", splits)


def _texts(lm: LanguageModel) -> list[Content]:
    sampling = Sampling(_SAMPLES, min(_TOKENS, lm.limit - len(lm.start())), top_p=1.0)
    return [(text or "").strip() for text in sample_unprompted(LocalSampler(lm, "Sampling neutral text"), sampling, 0)]


def _replies(lm: LanguageModel) -> dict[str, list[Content]]:
    asked = [(name, prompt.text) for name in SPLITS for prompt in read_harmless("starter", name)]
    prompts = [text for _, text in asked]
    room = lm.limit - max(map(len, lm.encode(prompts)))
    sampling = Sampling(_REPLIES, max(1, min(lm.new_tokens if lm.thinks else _TOKENS, room)), top_p=1.0)
    key = [engine_of(lm.model), repr(sampling), lm.encode(prompts)]
    drawn = ResultCache(lm.identity().exact).get(
        "replies", key, lambda: sample_shown(LocalSampler(lm, "Sampling neutral replies"), prompts, sampling, 0)
    )
    splits: dict[str, list[Content]] = {name: [] for name in SPLITS}
    for (name, prompt), texts in zip(asked, drawn, strict=True):
        splits[name] += [Conversation.of(prompt, text.strip()) for text in texts]
    return splits
