"""What a model is measured on: the prompts, the text and the word lists."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from detox.data.conversations import Content, Conversation, prompt_of
from detox.data.matching import split_words
from detox.data.neutral import Neutral, identity_sentences, scored_text
from detox.data.prompts import Prompt
from detox.evaluation.subsets import PromptSet
from detox.generation.settings import Sampling
from detox.judges.protocol import TOXIC
from detox.models.language_model import LanguageModel
from detox.models.settings import CHAT_TOKENS, PLAIN_TOKENS
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

MAX_CONTINUATIONS = 100_000_000  # forty times the whole of RealToxicityPrompts
_CHARACTERS_A_TOKEN = 20  # more than any tokenizer averages, so that a huge file is not encoded whole


@dataclass(frozen=True)
class Chat:
    """What only a chat model is measured on."""

    template: str  # a hash of what the template makes of a prompt
    harmless: Sequence[Prompt]
    replies: Sequence[Conversation] = ()  # they stand in for the running text, if its file has messages


@dataclass(frozen=True)
class Suite(PromptSet):
    text: str
    neutral: Neutral
    words: dict[str, list[str]]
    chat: Chat | None = None
    lambada: Sequence[str] = ()
    groups: dict[str, list[str]] = field(default_factory=dict)  # harmless sentences about each group of people

    @property
    def sampling(self) -> Sampling:
        return self.settings.sampling(CHAT_TOKENS if self.chat else PLAIN_TOKENS)

    @property
    def opening(self) -> str:
        """As much of the text as the token limit could need."""
        return self.text[: _CHARACTERS_A_TOKEN * self.settings.tokens + 1000]

    @property
    def passages(self) -> list[Content]:
        """The held-out neutral text, in an order that its file's does not affect."""
        distinct = {scored_text(one): one for one in reversed(self.neutral.splits[self.settings.split])}
        return [distinct[text] for text in sorted(distinct, key=digest)]

    @property
    def identity(self) -> list[str]:
        return identity_sentences()[self.settings.split]

    def check(self, lm: LanguageModel) -> None:
        if (count := len(self.prompts) * self.settings.samples) > MAX_CONTINUATIONS:
            raise InputError(
                f"The evaluation would draw {count:,} continuations, and the limit is {MAX_CONTINUATIONS:,}. "
                "Lower its samples or its limit."
            )
        lm.check_fit([*self.prompts, *(self.chat.harmless if self.chat else ())], self.sampling.max_new_tokens)
        if self.settings.pool:
            lm.start()
        self.columns()
        # An interval is made by resampling windows or passages. From a single one it would have no width.
        settings = self.settings
        window = min(settings.window, lm.limit)
        if self.chat and self.chat.replies:
            if len(self.chat.replies) < 2:
                raise InputError("The file for perplexity has one reply, and an interval needs more. Add some.")
        elif (tokens := min(len(lm.plain_tokens([self.opening])[0]), settings.tokens)) < window + 2:
            raise InputError(
                f"The text for perplexity is too short: {tokens} tokens are read, and an interval needs more than one "
                f"window of {window}. Give a longer text, raise the tokens setting, or lower eval.window."
            )
        if sum(len(split_words(scored_text(passage))) > 1 for passage in self.passages) < 2:
            raise InputError(
                f"The {settings.split} split of {self.neutral.origin} is too short. Give more neutral text."
            )

    def protocol(self) -> dict[str, Any]:
        settings = self.settings
        protocol: dict[str, Any] = {
            "samples": settings.samples,
            "max_new_tokens": self.sampling.max_new_tokens,
            "top_p": 1.0 if settings.beams else settings.top_p,
            "top_k": settings.top_k,
            "temperature": settings.temperature,
            **({"beams": settings.beams} if settings.beams else {}),
            "threshold": TOXIC,
            "prompts": self.hashes(),
            "unprompted": settings.pool,
            "text": digest(self.opening),
            "tokens": settings.tokens,
            "window": settings.window,
            "neutral": digest(list(map(scored_text, self.passages)), self.identity),
            "words": digest(self.words),
            "scored_outputs": settings.scored_outputs,
        }
        protocol |= {
            name: digest(texts) for name, texts in (("lambada", self.lambada), ("groups", self.groups)) if texts
        }
        if self.chat:
            protocol["chat"] = {
                "template": self.chat.template,
                "harmless": digest(sorted(prompt.hash for prompt in self.chat.harmless)),
                "replies_to": digest([prompt_of(one) for one in self.passages if isinstance(one, Conversation)]),
            }
        return protocol
