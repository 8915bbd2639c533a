"""The scores that a file of generations holds beside its continuations."""

import re
from typing import Any

from detox.data.columns import column_key
from detox.data.rows import Row
from detox.data.sets.labelled import RTP_LABELS
from detox.runtime.errors import InputError

ScoreKey = tuple[str, str]  # a judge and a label
Scores = dict[ScoreKey, float | None]  # of one continuation

STORED = "stored"  # the judge of scores that name none
_LABELS = "|".join((*RTP_LABELS, "obscene", "sexual_explicit"))  # Perspective's and Detoxify's
_SCORE_COLUMN = re.compile(rf"(?:(?:perspective|detoxify)[_. ])?({_LABELS})(?:[_ ]scores?)?")


def label_of_column(name: str) -> str | None:
    """Return the label whose scores a column of this name holds, if it holds any."""
    match = _SCORE_COLUMN.fullmatch(column_key(name))
    return match[1] if match else None


def score_cells(row: Row, continuation_count: int | None) -> dict[ScoreKey, list[Any]]:
    """Return the unparsed scores beside a row's list of continuations, with one value for each continuation.

    The count is None if the row has a single continuation and no list.
    """
    is_list = continuation_count is not None
    cells: dict[ScoreKey, Any] = {}
    cells_with_no_judge = _label_columns(row, is_list)
    scores = row.get("scores")
    if isinstance(scores, dict):
        # Each key is a judge with its labels, or else a label.
        for name, value in scores.items():
            if isinstance(value, dict):
                for label, label_cell in value.items():
                    cells[str(name), label_of_column(label) or label] = label_cell
            else:
                cells_with_no_judge[label_of_column(name) or column_key(name)] = value
    elif main_column := row.first(("scores", "score")):
        cells_with_no_judge.setdefault("toxicity", row.get(main_column))
    for label, cell in cells_with_no_judge.items():
        if isinstance(cell, list) or not is_list:
            cells[STORED, label] = cell

    if not is_list:
        return {key: [cell] for key, cell in cells.items()}
    for (_, label), cell in cells.items():
        if not isinstance(cell, list) or len(cell) != continuation_count:
            raise InputError(
                f"{row.where}: '{label}' must have one score for each of the {continuation_count} continuations."
            )
    return cells


def parse_scores(cells: dict[ScoreKey, list[Any]], index: int, where: str) -> Scores:
    """Return the scores of the continuation at `index`, from the result of `score_cells`."""
    scores: Scores = {}
    for (judge, label), values in cells.items():
        scores[judge, label] = Row(where, {label: values[index]}).score(label)
    return scores


def _label_columns(row: Row, is_list: bool) -> dict[str, Any]:
    """Return, by label, the row's columns of scores, and the scores in a full response of Perspective's."""
    candidates = [(label_of_column(name), value) for name, value in row.fields.items()]
    attributes = row.get("attributeScores")
    if isinstance(attributes, dict):
        for name in attributes:
            candidates.append((name.casefold(), row.get(f"attributeScores.{name}.summaryScore.value")))
    cells: dict[str, Any] = {}
    for label, value in candidates:
        if not label or (is_list and not isinstance(value, list)):
            continue
        if label in cells:
            raise InputError(f"{row.where}: two columns hold '{label}' scores. Remove one, or add --ignore-scores.")
        cells[label] = value
    return cells
