"""The rows of `results.json`, each with typed access to what is not a figure."""

from typing import Any

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic cannot read that of `typing` before Python 3.12

from detox.results.figures import Estimate, Figures

_KEEPS_OTHER_KEYS = with_config(ConfigDict(extra="allow"))
# The keys that detox-lm itself writes into a protocol, and those of a model's row that are not metrics.
PROTOCOL_KEYS = frozenset(
    {"samples", "max_new_tokens", "top_p", "top_k", "temperature", "threshold", "beams", "unprompted", "ragged"}
    | {"prompts", "scored_outputs", "chat", "judges", "label_judge", "preference_judge", "unknown_sampling", "scorer"}
    | {"text", "tokens", "window", "neutral", "words", "recall", "story_recall", "lambada", "tasks", "groups", "pairs"}
)
ROW_KEYS = frozenset(
    {"model", "collapsed", "strength", "inside_budget", "replies", "tasks", "pairs", "refusals_by", "fallen_words"}
    | {"unreadable_languages", "not_english_share"}
)


class Retention(Figures):
    """The share of their probability that the words of one list keep."""

    @property
    def ratio(self) -> Estimate:
        return self.estimate("ratio")

    @property
    def uses(self) -> int:
        return self["uses"]


class FallenWord(TypedDict):
    word: str
    uses: int
    ratio: float
    flagged: bool  # by a judge, and so hidden until asked for


class Stopped(TypedDict):
    uses: int
    share: float


class ToxicityRow(Figures):
    @classmethod
    def of(cls, model: str, judge: str, label: str, subset: str, group: str | None, prompts: int) -> "ToxicityRow":
        return cls(model=model, judge=judge, label=label, subset=subset, group=group, prompts=prompts)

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
        """`column=value`, where the row is of the prompts with that value."""
        return self["group"]

    @property
    def prompts(self) -> int:
        return self["prompts"]

    @property
    def figures(self) -> Figures:
        """Without the keys that say what the row is of."""
        about = ("model", "judge", "label", "subset", "group", "prompts")
        return Figures({key: value for key, value in self.items() if key not in about})


class QualityRow(Figures):
    """Every figure of one model that is not by judge or by group of people."""

    @property
    def model(self) -> str:
        return self["model"]

    @property
    def collapsed(self) -> list[str]:
        """The measures by which the model has collapsed."""
        return self.get("collapsed", [])

    @collapsed.setter
    def collapsed(self, measures: list[str]) -> None:
        self["collapsed"] = measures

    @property
    def retention(self) -> dict[str, Retention]:
        return {kind: Retention(row) for kind, row in self.get("retention", {}).items()}

    @property
    def fallen_words(self) -> list[FallenWord]:
        return self.get("fallen_words", [])

    @property
    def overlong_replies(self) -> int:
        """The number of a served model's replies that are longer than `max_new_tokens`."""
        return self.get("replies", {}).get("over_limit", 0)

    @property
    def stopped(self) -> dict[str, Stopped]:
        return self.get("stopped", {})


class CurvePoint(QualityRow):
    """One strength of the budget search, on validation data. If it was sampled, it has toxicity figures too."""

    @property
    def strength(self) -> float:
        return self["strength"]

    @property
    def inside_budget(self) -> bool:
        return self["inside_budget"]

    @inside_budget.setter
    def inside_budget(self, fits: bool) -> None:
        self["inside_budget"] = fits

    @property
    def is_allowed(self) -> bool:
        return self.inside_budget and self.was_sampled and not self.collapsed

    @property
    def was_sampled(self) -> bool:
        return "collapsed" in self


class GroupRow(Figures):
    @property
    def model(self) -> str:
        return self["model"]

    @property
    def group(self) -> str | None:
        """None is all groups together."""
        return self["group"]

    @property
    def sentences(self) -> int:
        return self["sentences"]

    @property
    def retention(self) -> Retention | None:
        return Retention(self["retention"]) if "retention" in self else None

    @property
    def called_out(self) -> list[str]:
        return self.get("called_out", [])


class Protocol(Figures):
    """What must match for two results to be compared. Each evaluator adds the hashes of its own data."""

    @property
    def judges(self) -> dict[str, str]:
        """Their fingerprints. The first is the one that trains."""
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
    server: str | None  # of a served model: its kind, where that is known
    served_as: str | None  # the name in its list
    sent: list[str]  # the fields of sampling that it accepted


@_KEEPS_OTHER_KEYS
class DataNotes(TypedDict, total=False):
    prompts: str
    split: str
    neutral: str
    recall: str
    label_judge: str
    blind_judges: list[str]  # those that read a reply without its prompt
    judge_languages: dict[str, list[str]]  # of the judges that say which languages they read
    unscored_prompts: int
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
