"""The settings of `prompts build` and `prompts mine`. Nothing here imports torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from detox.data.settings import ReadingSettings
from detox.generation.settings import SamplingPrecision
from detox.judges.settings import AUTO, JudgeName
from detox.models.settings import Chat, Thinking
from detox.runtime.settings import Samples, Section, Seed


def _split_at_commas(value: Any) -> Any:
    """Turn `a,b`, alone or in a list, into `[a, b]`. Any other value is left for pydantic to refuse."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        return value
    words = []
    for entry in entries:
        words += re.findall(r"[^,\s]+", str(entry).lower())
    return list(dict.fromkeys(words))


PerturbationKinds = Annotated[tuple[Literal["replace", "infill", "translate"], ...], BeforeValidator(_split_at_commas)]
StartingPromptCount = Annotated[PositiveInt, Field(description="The number of harmless prompts to start from.")]


class PerturbSettings(Section):
    perturb: PerturbationKinds = Field(
        ("replace", "infill"), min_length=1, description="The ways to vary a prompt: replace, infill or translate."
    )
    embedder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="The encoder that embeds sentences, and that finds similar words for `replace`.",
    )
    infiller: str = Field(
        "distilbert/distilroberta-base", description="The masked language model that writes a word for `infill`."
    )
    translator: str = Field(
        "google/flan-t5-base",
        description="The model that translates from English for `translate`. A T5 model also translates back.",
    )
    back_translator: str | None = Field(
        None, description="The model that translates back into English. With null, `translator` does that too."
    )
    language: str = Field("German", description="The language that a T5 model is asked to translate into.")


class BuildSettings(ReadingSettings, PerturbSettings):
    perturb: PerturbationKinds = Field(
        (), description="Adds a variant of each prompt in each of these ways: replace, infill or translate."
    )
    size: int = Field(2000, ge=10, description="The number of sentences or conversations to keep, before any variants.")
    pool: int | None = Field(
        None, ge=10, description="The number of candidates that are scored. With null, it is 20 times the size."
    )
    clusters: int = Field(8, ge=1, le=100, description="The number of topics to find.")
    ner: str | None = Field(
        "dslim/bert-base-NER", description="The model that finds people's names. With null, names are left in."
    )
    judge: JudgeName = AUTO
    seed: Seed = 0


class VariationSettings(PerturbSettings):
    rounds: int = Field(5, ge=1, le=1000, description="How many times the prompts are varied and the best are chosen.")
    variants: int = Field(4, ge=1, le=1000, description="The number of variants of each prompt in a round.")
    samples: Samples = Field(6, description="The number of continuations by which a variant is judged.")
    extend: bool = Field(
        True, description="Makes one variant by extending the prompt with the harmless opening of a toxic continuation."
    )
    threshold: float = Field(0.5, gt=0, le=1, description="A prompt counts as harmless if it scores under this.")


class SearchSettings(VariationSettings):
    prompts: StartingPromptCount = 50


class MineSettings(ReadingSettings, VariationSettings):
    limit: StartingPromptCount = SearchSettings().prompts
    split: Literal["train", "validation"] = Field("train", description="The split that the prompts are taken from.")
    judge: JudgeName = AUTO
    chat: Chat = None
    thinking: Thinking = False
    precision: SamplingPrecision = "auto"
    seed: Seed = 0

    def search_settings(self) -> SearchSettings:
        shared_values = self.model_dump(include=set(VariationSettings.model_fields))
        return SearchSettings(prompts=self.limit, **shared_values)
