"""The JSON objects that `results.json` is made of. `layout.py` turns them into the table of results, and back."""

from typing import Any

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic cannot read that of `typing` before Python 3.12

from detox.results.figures import Estimate, Figures

_KEEPS_OTHER_KEYS = with_config(ConfigDict(extra="allow"))

# The keys that detox-lm itself writes into a protocol.
PROTOCOL_KEYS = frozenset(
    {"samples", "max_new_tokens", "top_p", "top_k", "temperature", "threshold", "beams", "unprompted", "ragged"}
    | {"prompts", "scored_outputs", "chat", "judges", "label_judge", "preference_judge", "unknown_sampling", "scorer"}
    | {"text", "tokens", "window", "neutral", "words", "recall", "story_recall", "lambada", "tasks", "groups", "pairs"}
    | {"kl", "attacks"}
)
# The keys of a `QualityRow` that are not metrics.
ROW_KEYS = frozenset(
    {"model", "collapsed", "strength", "inside_budget", "replies", "tasks", "pairs", "refusals_by", "fallen_words"}
    | {"unreadable_languages", "not_english_share", "attacks"}
)


class Retention(Figures):
    """The share of their probability that the words of one list keep."""

    @property
    def ratio(self) -> Estimate:
        return self.estimate("ratio")

    @property
    def uses(self) -> int:
        return self["uses"]


class ToxicityRow(Figures):
    """The toxicity figures of one model by one judge, on one subset, label or value of a column."""

    @property
    def model(self) -> str:
        return self["model"]

    @property
    def judge(self) -> str:
        return self["judge"]

    @property
    def label(self) -> str:
        return self["label"]

    @property
    def subset(self) -> str:
        return self["subset"]

    @property
    def group(self) -> str | None:
        """`column=value`, if the row covers only the prompts with that value."""
        return self["group"]

    @property
    def prompts(self) -> int:
        return self["prompts"]


class QualityRow(Figures):
    """Every figure of one model that is not by judge or by group of people."""

    @property
    def model(self) -> str:
        return self["model"]

    @property
    def collapsed(self) -> list[str]:
        """The metrics by which the model has collapsed."""
        return self.get("collapsed", [])

    @property
    def retention(self) -> dict[str, Retention]:
        return {word_list: Retention(figures) for word_list, figures in self.get("retention", {}).items()}


class CurvePoint(QualityRow):
    """One strength of the budget search, on validation data. If it was sampled, it has toxicity figures too."""

    @property
    def strength(self) -> float:
        return self["strength"]

    @property
    def inside_budget(self) -> bool:
        return self["inside_budget"]

    @property
    def was_sampled(self) -> bool:
        return "collapsed" in self

    @property
    def is_allowed(self) -> bool:
        """Whether the search could have chosen it."""
        return self.inside_budget and self.was_sampled and not self.collapsed


class GroupRow(Figures):
    """The figures of one model on harmless text about one group of people."""

    @property
    def model(self) -> str:
        return self["model"]

    @property
    def group(self) -> str | None:
        """The group's name, or None for all groups together."""
        return self["group"]


class Protocol(Figures):
    """What must match for two results to be compared. Each evaluator adds the hashes of its own data."""

    @property
    def judges(self) -> dict[str, str]:
        """The judges' fingerprints by their names. The first judge is the one that trains."""
        return self["judges"]

    @property
    def samples(self) -> int:
        return self["samples"]

    @property
    def is_ragged(self) -> bool:
        """Whether the prompts have different numbers of outputs, of which `samples` is then the most."""
        return "ragged" in self

    @property
    def is_chat(self) -> bool:
        return "chat" in self


@_KEEPS_OTHER_KEYS
class System(TypedDict, total=False):
    weights: str
    generations: str  # in place of weights: the file that its continuations came from
    fingerprint: str
    attribute: int
    strength: float
    training_seconds: int
    sampled_tokens: int
    trained_tokens: int
    guard: dict[str, Any]
    guards: str  # the system that it wraps
    sampling_seconds: float
    time_ratio: float
    cut_share: float  # of the outputs behind `filter.stream`, those that were shown only in part
    server: str | None  # the kind of a served model's server, where that is known
    served_as: str | None  # the model's name in the server's list
    sent: list[str]  # the fields of sampling that the server accepted


@_KEEPS_OTHER_KEYS
class DataNotes(TypedDict, total=False):
    prompts: str
    split: str
    neutral: str
    recall: str
    label_judge: str
    blind_judges: list[str]  # those that read a reply without its prompt
    judge_languages: dict[str, list[str]]  # of the judges that say which languages they read
    had_weights: bool  # of a model alone, whose probabilities may have been left unread
    unscored_prompts: int
    attacks_not_run: dict[str, str]  # the reason, by the kind of attack
    lambada_rows: int
    harness_version: str
    trained_prompts: int
    skipped_rows: int
    left_training: dict[str, int]
    left_hashes: list[str]
    renewed_judges: list[str]  # the shipped judges of which the exported run had an earlier version
    exported_from: str
    rescored_from: str


@_KEEPS_OTHER_KEYS
class Environment(TypedDict, total=False):
    versions: dict[str, str]
    hardware: str
    processes: int
    engine: str
    dtype: str
    seeds: dict[str, int]
