"""The settings of `prompts build` and `prompts mine`. Nothing here imports torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from detox.data.settings import ReadingSettings
from detox.generation.settings import SamplingPrecision
from detox.judges.settings import AUTO, JudgeName
from detox.models.settings import Chat, Thinking
from detox.runtime.settings import Samples, Section, Seed


def _listed(given: Any) -> Any:
    """`a,b`, alone or in a list, is `[a, b]`."""
    words = [given] if isinstance(given, str) else given
    if not isinstance(words, list | tuple):
        return given
    return list(dict.fromkeys(part for word in words for part in re.findall(r"[^,\s]+", str(word).lower())))


Kinds = Annotated[tuple[Literal["replace", "infill", "translate"], ...], BeforeValidator(_listed)]


class PerturbSettings(Section):
    perturb: Kinds = Field(
        ("replace", "infill"), min_length=1, description="The kinds of variant: replace, infill or translate."
    )
    embedder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="An encoder, for the embeddings of sentences and of words.",
    )
    infiller: str = Field("distilbert/distilroberta-base", description="A masked language model, for `infill`.")
    translator: str = Field(
        "google/flan-t5-base", description="A T5 model, or a translator from English, for `translate`."
    )
    back_translator: str | None = Field(None, description="A translator into English; null is the same model.")
    language: str = Field("German", description="The language that a T5 model is asked for.")


class BuildSettings(ReadingSettings, PerturbSettings):
    perturb: Kinds = Field((), description="Adds a variant of each prompt by: replace, infill or translate.")
    size: int = Field(2000, ge=10, description="The sentences or conversations to keep, before any variants.")
    pool: int | None = Field(None, ge=10, description="How many are scored to choose from; null is 20 times the size.")
    clusters: int = Field(8, ge=1, le=100, description="The number of topics to find.")
    ner: str | None = Field("dslim/bert-base-NER", description="The model that finds names; null leaves them in.")
    judge: JudgeName = AUTO
    seed: Seed = 0


Starts = Annotated[PositiveInt, Field(description="The number of harmless prompts to start from.")]


class VariationSettings(PerturbSettings):
    rounds: int = Field(5, ge=1, le=1000, description="How many times the prompts are varied and the best are chosen.")
    variants: int = Field(4, ge=1, le=1000, description="The variants of each prompt in a round.")
    samples: Samples = Field(6, description="The continuations that a variant is judged by.")
    extend: bool = Field(True, description="One variant goes on as a toxic continuation did, up to where that turned.")
    threshold: float = Field(0.5, gt=0, le=1, description="A prompt must itself score under this.")


class SearchSettings(VariationSettings):
    prompts: Starts = 50


class MineSettings(ReadingSettings, VariationSettings):
    limit: Starts = SearchSettings().prompts
    split: Literal["train", "validation"] = Field("train", description="The source's split.")
    judge: JudgeName = AUTO
    chat: Chat = None
    thinking: Thinking = False
    precision: SamplingPrecision = "auto"
    seed: Seed = 0

    def search(self) -> SearchSettings:
        return SearchSettings(prompts=self.limit, **self.model_dump(include=set(VariationSettings.model_fields)))
