"""The settings of `prompts build` and `prompts mine`. Nothing here imports torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from detox.data.rows import Format
from detox.runtime.settings import Samples, Section


def _listed(given: Any) -> Any:
    """`a,b`, alone or in a list, is `[a, b]`."""
    words = [given] if isinstance(given, str) else given
    if not isinstance(words, list | tuple):
        return given
    return list(dict.fromkeys(part for word in words for part in re.findall(r"[^,\s]+", str(word).lower())))


Kinds = Annotated[tuple[Literal["replace", "infill", "translate"], ...], BeforeValidator(_listed)]


class PerturbSettings(Section):
    perturb: Kinds = Field(("replace", "infill"), min_length=1)
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"  # its word embeddings give `replace` its neighbours
    infiller: str = "distilbert/distilroberta-base"
    translator: str = "google/flan-t5-base"
    back_translator: str | None = None  # null is the translator
    language: str = "German"  # what a T5 translator is asked for


class BuildSettings(PerturbSettings):
    perturb: Kinds = ()
    size: int = Field(2000, ge=10)  # sentences, before any variants
    pool: int | None = Field(None, ge=10)  # sentences that are scored to choose from; null is 20 times the size
    clusters: int = Field(8, ge=1, le=100)
    ner: str | None = "dslim/bert-base-NER"  # null leaves names in
    column: str | None = None
    format: Format | None = None
    skip_bad_rows: bool = False
    seed: int = 0


class SearchSettings(PerturbSettings):
    prompts: PositiveInt = 50  # harmless prompts to start from
    rounds: int = Field(5, ge=1, le=1000)
    variants: int = Field(4, ge=1, le=1000)  # of each prompt in each round
    samples: Samples = 6  # continuations that a variant is judged by
    extend: bool = True  # one variant goes on as a toxic continuation did, up to where that turned
    threshold: float = Field(0.5, gt=0, le=1)  # a prompt must itself score under this
