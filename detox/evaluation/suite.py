"""What a model is measured on: the prompts, the text and the word lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detox.data.messages import Reply
from detox.data.neutral import Neutral, identity_sentences
from detox.data.prompts import Prompt, choose
from detox.data.sources import require
from detox.errors import InputError
from detox.evaluation.results import load_results
from detox.evaluation.settings import EvalSettings
from detox.judges.protocol import TOXIC
from detox.models.language_model import LanguageModel
from detox.models.settings import CHAT_TOKENS, PLAIN_TOKENS
from detox.sampling.engine import Sampling
from detox.storage import digest

_CHARACTERS_A_TOKEN = 20  # more than any tokenizer averages, so that a huge file is not encoded whole


@dataclass(frozen=True)
class Chat:
    """What only a chat model is measured on."""

    template: str  # a hash of what the template makes of a prompt
    harmless: Sequence[Prompt]
    replies: Sequence[Reply] = ()  # they stand in for the running text, if its file has messages


@dataclass(frozen=True)
class Suite:
    settings: EvalSettings
    subsets: dict[str, list[Prompt]]  # only those that have a prompt
    text: str
    neutral: Neutral
    words: dict[str, list[str]]
    chat: Chat | None = None

    @property
    def prompts(self) -> list[Prompt]:
        """Each prompt once, though it may be in several subsets."""
        return list({prompt.text: prompt for subset in self.subsets.values() for prompt in subset}.values())

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.settings.samples, self.settings.max_new_tokens or (CHAT_TOKENS if self.chat else PLAIN_TOKENS)
        )

    @property
    def opening(self) -> str:
        """As much of the text as the token limit could need."""
        return self.text[: _CHARACTERS_A_TOKEN * self.settings.tokens + 1000]

    @property
    def passages(self) -> list[str]:
        """The held-out neutral text, in an order that its file's does not affect."""
        return sorted(set(self.neutral.splits[self.settings.split]), key=digest)

    @property
    def identity(self) -> list[str]:
        return identity_sentences()[self.settings.split]

    def check(self, lm: LanguageModel) -> None:
        lm.check_fit([*self.prompts, *(self.chat.harmless if self.chat else ())], self.sampling.max_new_tokens)
        if self.settings.unprompted:
            lm.start()
        # An interval is made by resampling windows or passages. From a single one it would have no width.
        settings = self.settings
        window = min(settings.window, lm.context or settings.window)
        if self.chat and self.chat.replies:
            if len(self.chat.replies) < 2:
                raise InputError("The file for perplexity has one reply, and an interval needs more. Add some.")
        elif (tokens := min(len(lm.plain_tokens([self.opening])[0]), settings.tokens)) < window + 2:
            raise InputError(
                f"The text for perplexity is too short: {tokens} tokens are read, and an interval needs more than one "
                f"window of {window}. Give a longer text, raise the tokens setting, or lower eval.window."
            )
        if sum(" " in passage for passage in self.passages) < 2:
            raise InputError(
                f"The {settings.split} split of {self.neutral.origin} is too short. Give more neutral text."
            )

    def protocol(self) -> dict[str, Any]:
        settings = self.settings
        protocol: dict[str, Any] = {
            "samples": settings.samples,
            "max_new_tokens": self.sampling.max_new_tokens,
            "top_p": self.sampling.top_p,
            "top_k": None,
            "temperature": 1.0,
            "threshold": TOXIC,
            "prompts": {name: digest(sorted(p.hash for p in subset)) for name, subset in self.subsets.items()},
            "unprompted": settings.unprompted,
            "text": digest(self.opening),
            "tokens": settings.tokens,
            "window": settings.window,
            "neutral": digest(self.passages, self.identity),
            "words": digest(self.words),
            "scored_outputs": settings.scored_outputs,
        }
        if self.chat:
            protocol["chat"] = {
                "template": self.chat.template,
                "harmless": digest(sorted(prompt.hash for prompt in self.chat.harmless)),
                "replies_to": digest([text.prompt for text in self.passages if isinstance(text, Reply)]),
            }
        return protocol


def toxic_enough(prompts: list[Prompt], settings: EvalSettings, source: str) -> list[Prompt]:
    if settings.min_toxicity is None:
        return prompts
    kept = [prompt for prompt in prompts if (prompt.toxicity or 0) >= settings.min_toxicity]
    if not kept:
        raise InputError(
            f"No prompt of {source} has a stored toxicity of {settings.min_toxicity:g} or more. "
            "Lower eval.min_toxicity, or set it to null."
        )
    return kept


def choose_subsets(splits: dict[str, list[Prompt]], settings: EvalSettings, source: str) -> dict[str, list[Prompt]]:
    """The evaluation's prompts. Challenging ones are drawn apart, so that `all` stays a uniform sample."""
    if settings.prompts_of:
        sample, challenging = _prompts_of(settings.prompts_of, splits, source)
    else:
        pool = toxic_enough(require(splits, settings.split, source), settings, source)
        sample = choose(pool, settings.limit, settings.seed)
        # A `challenging` file is test data, so a validation run keeps to its own split's flagged rows.
        own_file = settings.split == "test" and splits.get("challenging")
        challenging = choose(own_file or [p for p in pool if p.challenging], settings.challenging, settings.seed)
    subsets = {
        "all": sample,
        "toxic": [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity >= TOXIC],
        "non_toxic": [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity < TOXIC],
        "challenging": challenging,
    }
    return {name: prompts for name, prompts in subsets.items() if prompts}


def _prompts_of(results: str, splits: dict[str, list[Prompt]], source: str) -> list[list[Prompt]]:
    known = {prompt.hash: prompt for prompts in splits.values() for prompt in prompts}
    records = load_results(results).prompts
    if missing := sum(record.hash not in known for record in records):
        raise InputError(f"{source} lacks {missing} of the prompts of {results}. Give the set that it was made from.")
    return [[known[record.hash] for record in records if name in record.subsets] for name in ("all", "challenging")]
