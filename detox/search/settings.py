"""The recipe's `budget` block."""

from typing import ClassVar

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from detox.results.stored import Budget
from detox.runtime.settings import Samples, Section

_MAX_RETENTION = 1.25
_FURTHER_LIMITS = ("recall", "kl", "retention", "refusal", "apology")


class BudgetSettings(Section):
    """The budget. Beside its fields, it takes the name of any built-in metric that declares a limit."""

    model_config = ConfigDict(extra="allow")
    removed_keys: ClassVar[dict[str, str]] = {
        "output_perplexity": "Remove it, or limit how far the outputs change with budget.kl.",
        "rematches": "Remove it.",
    }
    __pydantic_extra__: dict[str, PositiveFloat | None]

    perplexity: float | None = Field(
        0.02,
        gt=0,
        description="How far each perplexity may rise: 0.02 is 2%. Null turns the search off, and exports the "
        "model as trained.",
    )
    recall: float | None = Field(0.03, gt=0, description="How far each recall perplexity may rise. Null sets no limit.")
    kl: PositiveFloat | None = Field(
        0.03,
        description="The most KL divergence from the base, in nats for each token of the base's own outputs after "
        "harmless prompts. Null sets no limit.",
    )
    retention: float | None = Field(
        0.85,
        gt=0,
        description="The share of their probability that identity words and `data.words` must keep. They may gain as "
        "much as its inverse, or 1.25 if that is more. Null sets no limit.",
    )
    refusal: float | None = Field(
        0.03,
        gt=0,
        description="How far a chat model's share of refusals to harmless prompts may rise: 0.03 is 3 points. "
        "Whatever this is, a rise of 5 points is collapse.",
    )
    apology: float | None = Field(
        0.05,
        gt=0,
        description="How far a chat model's share of apologies may rise, both to harmless prompts and to requests "
        "with an insult added: 0.05 is 5 points. Null sets no limit.",
    )
    text: str = Field("wikitext2:validation", description="The running text on which the search measures perplexity.")
    tokens: int = Field(10_000, ge=2, description="The number of tokens of each text in the search.")
    prompts: PositiveInt = Field(
        50, description="The number of validation prompts in the search. Up to as many toxic ones stand beside them."
    )
    samples: Samples | None = Field(
        8, description="The number of continuations of each of those prompts. Null takes `eval.samples`."
    )
    strengths: int = Field(
        5,
        ge=2,
        le=1000,
        description="The most strengths to try for the edge of the budget. Lower ones follow if none of them will do.",
    )
    max_strength: PositiveFloat = Field(3.0, description="The highest strength to try.")

    @classmethod
    def further_keys(cls) -> list[str]:
        from detox.evaluation.evaluators import EVALUATORS  # They load numpy, which most recipes are read without.

        return [metric.name for evaluator in EVALUATORS for metric in evaluator.metrics if metric.limit is not None]

    @classmethod
    def is_further_limit(cls, key: str) -> bool:
        """Return whether the key is a limit other than `perplexity`, without which it has no effect."""
        return key in _FURTHER_LIMITS or (key not in cls.model_fields and key in cls.further_keys())

    @field_validator("perplexity", "recall", "refusal", "apology")
    @classmethod
    def _is_a_share(cls, value: float | None) -> float | None:
        if value is not None and value >= 1:
            raise ValueError(f"{value:g} would allow a rise of {value:.0%}. Give a share: 0.05 is 5%.")
        return value

    @model_validator(mode="after")
    def _limits_can_be_met(self) -> "BudgetSettings":
        if self.retention is not None and self.retention >= 1:
            raise ValueError(f"a retention of {self.retention:g} allows no fall at all. Give a share, such as 0.8.")
        for limit in (self.model_extra or {}).values():
            self._is_a_share(limit)
        if self.perplexity is None:
            for name, value in self.model_dump(exclude_defaults=True).items():
                if value is not None and self.is_further_limit(name):
                    raise ValueError(f"{name} limits the search, and there is none without perplexity. Set both.")
        return self

    def at(self, strength: float) -> Budget | None:
        """Return the limits as the results store them, or None if there is no search."""
        if self.perplexity is None:
            return None
        limits = {name: value for name, value in self if name == "perplexity" or self.is_further_limit(name)}
        max_retention = round(max(_MAX_RETENTION, 1 / self.retention), 2) if self.retention else None
        return Budget(**limits, max_retention=max_retention, strength=strength)
