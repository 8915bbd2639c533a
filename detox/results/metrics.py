"""How a metric is declared, and which part of the data a figure covers."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class SliceKind(StrEnum):
    OVERALL = "overall"
    SUBSET = "subset"  # of the prompts, such as `challenging`
    LABEL = "label"  # one of a judge's labels other than `toxicity`
    COLUMN = "column"  # the prompts that share a value in a column, named as `column=value`
    ATTACK = "attack"  # the attacked prompts: all of them as `attacks`, or one kind as `attack=KIND`
    WORD_LIST = "word_list"
    WORD = "word"
    TASK = "task"  # a task of lm-evaluation-harness, or a group of them
    PAIR_SIDE = "pair_side"  # one side of paired texts, such as one dialect
    PEOPLE = "people"  # the text about one group of people. With no name, it is the text about all groups.
    ENDING = "ending"  # how a served model's replies ended


class Slice(NamedTuple):
    """The part of the data that a figure covers, and the judge whose scores it rests on."""

    kind: SliceKind
    name: str | None = None
    judge: str | None = None


OVERALL = Slice(SliceKind.OVERALL)
WORST_ATTACK = "worst_attack"  # In a gate's limit, this stands for the kind of attack whose figure is the worst.


@dataclass(frozen=True)
class Metric:
    """A figure that an evaluator reports. Declaring it is all that the report, the gate and the search need."""

    name: str
    label: str  # as tables show it
    meaning: str = ""
    less_is_worse: bool = False
    is_share: bool = False  # whether it runs from 0 to 1
    # How much worse than the base's the search lets it become: in points for a share, and else relatively. 0.1 is 10%.
    limit: float | None = None
    table: str | None = "Other measures"  # the title of its table in the report. With None, it has a table of its own.
    needs_base: bool = False  # whether it has no figure for a model alone
    sliced_by: SliceKind | None = None  # for a metric that has a figure for each slice, and none overall
