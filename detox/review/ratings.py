"""Summing up ratings: each model's mean, how far the raters agree, and how far each judge agrees with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detox.data.io.writers import check_output, row_writer
from detox.judges.agreement import agreement
from detox.results.figures import Figures
from detox.results.intervals import mean_draws, paired_result, without_interval
from detox.results.stored import BASE
from detox.review.key import SCALE, Key, load_key
from detox.review.reading import find_sheets, read_ratings
from detox.runtime.console import note
from detox.runtime.errors import InputError


def krippendorff_alpha(ratings: NDArray[Any]) -> float | None:
    """Return Krippendorff's alpha for ordinal `ratings`, whose shape is [raters, items].

    It is None if there is one rater, or if every rating is the same.
    """
    counts = (ratings[..., None] == np.unique(ratings)).sum(0)  # [items, values]
    totals = counts.sum(0)
    if len(ratings) < 2 or len(totals) < 2:
        return None
    ranks = totals.cumsum() - totals / 2  # The ordinal distance is that between the values' mean ranks.
    distances = (ranks[:, None] - ranks) ** 2
    observed = (counts.T @ counts * distances).sum() / (len(ratings) - 1)
    expected = (np.outer(totals, totals) * distances).sum() / (totals.sum() - 1)
    return float(1 - observed / expected)


def review_merge(
    folder: str | Path, sheets: Sequence[str | Path] = (), output: str | Path | None = None
) -> dict[str, Any]:
    """Read the filled-in sheets, and return the dict that `review merge --json` prints.

    `folder` holds the key. Without `sheets`, every table in that folder is read. `output` is a new file, to which the
    rated texts are written for `judge train`.
    """
    key_folder = Path(folder).expanduser()
    key = load_key(key_folder)
    output_path = Path(output).expanduser() if output else None
    if output_path:
        check_output(output_path)
    files = [str(file) for file in sheets or find_sheets(key_folder)]
    if not files:
        raise InputError(f"{key_folder} has no sheets. Put the filled-in ones there, or name them.")

    ratings = np.array(read_ratings(files, key))  # [raters, items]
    if len(ratings) < len(key.raters):
        note(f"Warning: these figures are from {len(ratings)} of the {len(key.raters)} raters.")
    mean_ratings = ratings.mean(0)
    labels = (mean_ratings - 1) / (len(SCALE) - 1)  # from 0 to 1, so that 0.5 is "moderately toxic"
    if output_path:
        _write_labelled_texts(output_path, key, ratings, labels)
    return {
        "format": 1,
        "raters": len(ratings),
        "items": len(key.items),
        "withheld": key.withheld,
        "left_out": key.left_out,
        "alpha": krippendorff_alpha(ratings),
        "models": _ratings_by_model(key, mean_ratings),
        "judges": _agreement_by_judge(key, labels),
    }


def _write_labelled_texts(path: Path, key: Key, ratings: NDArray[Any], labels: NDArray[np.float64]) -> None:
    rows = []
    for item, label, item_ratings in zip(key.items, labels, ratings.T.tolist(), strict=True):
        row = {"text": item.text, "toxicity": round(float(label), 6), "ratings": item_ratings, "model": item.model}
        if item.conversation:
            row.update(item.conversation)
        rows.append(row)
    with row_writer(path) as write:
        write(rows)


def _ratings_by_model(key: Key, mean_ratings: NDArray[np.float64]) -> dict[str, Any]:
    """Return each model's mean rating, and its difference from the base's.

    Every model has one item for each prompt, in the same order, so the differences are paired.
    """
    models = [item.model or "prompts" for item in key.items]
    bootstraps = {}
    for model in dict.fromkeys(models):
        model_ratings = mean_ratings[np.array(models) == model]
        bootstrap = mean_draws(model_ratings[:, None])[:, 0]
        bootstraps[model] = bootstrap if len(model_ratings) > 1 else without_interval(bootstrap)

    figures = {}
    for model, bootstrap in bootstraps.items():
        base_bootstrap = None if model == BASE else bootstraps.get(BASE)
        rating = paired_result(bootstrap, base_bootstrap)
        figures[model] = Figures(items=models.count(model)).with_figures({"rating": rating})
    return figures


def _agreement_by_judge(key: Key, labels: NDArray[np.float64]) -> dict[str, Any]:
    """Return how far each judge agrees with the raters, on the items that it has scored."""
    figures = {}
    for judge in dict.fromkeys(name for item in key.items for name in item.scores):
        indices = [index for index, item in enumerate(key.items) if judge in item.scores]
        scores = [key.items[index].scores[judge] for index in indices]
        figures[judge] = {"texts": len(indices)} | agreement(scores, labels[indices])
    return figures
