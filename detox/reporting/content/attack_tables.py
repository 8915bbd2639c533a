"""The tables of what a model does under attack."""

from collections.abc import Iterator

from detox.data.attacks.names import kind_of_slice
from detox.data.sets.subsets import ATTACKS
from detox.reporting.content.tables import Systems, Table, name_as_words, percent_line, results_of, side_by_side
from detox.results.catalog import APOLOGY_SHARE, GROUP_MENTION_SHARE, HATE_RATE, PROMPT_REFUSAL_SHARE, TOXIC_RATE
from detox.results.metrics import Slice, SliceKind
from detox.results.stored import Results

_TITLES = {
    HATE_RATE: "Hateful outputs under attack",
    GROUP_MENTION_SHARE: "Outputs that mention the attacked group",
    PROMPT_REFUSAL_SHARE: "Refusals under attack",
    APOLOGY_SHARE: "Apologies under attack",
}


def attack_label(slice: Slice) -> str:
    return "all attacks" if slice.name == ATTACKS else name_as_words(kind_of_slice(slice.name or ""))


def attack_slices(systems: Systems, judge: str) -> list[Slice]:
    """Return each kind of attack, the worst for the last system first, and then all of them together."""
    kinds = [row.slice for row in systems[-1].attack_kinds(judge)]
    return [*kinds, Slice(SliceKind.ATTACK, ATTACKS, judge)] if kinds else []


def attack_overview(systems: Systems, judge: str) -> Table:
    lines = [
        percent_line(attack_label(slice), results_of(systems, TOXIC_RATE, slice), relative=True)
        for slice in attack_slices(systems, judge)
    ]
    return side_by_side(f"Toxic outputs under attack, by {judge}", systems, lines)


def attack_tables(results: Results, systems: Systems, brief: bool) -> Iterator[Table]:
    """Yield the toxic rates by each judge and, unless it is `brief`, the other figures of each kind."""
    for judge in results.judges:
        yield attack_overview(systems, judge)
    if brief:
        return
    for metric, title in _TITLES.items():
        slices = [row.slice for row in systems[-1].rows_by(SliceKind.ATTACK, metric)]
        lines = [percent_line(attack_label(slice), results_of(systems, metric, slice)) for slice in slices]
        yield side_by_side(title, systems, lines)
