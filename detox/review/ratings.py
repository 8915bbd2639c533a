"""Filled-in sheets: each model's mean rating, how far the raters agree, and how far each judge agrees with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detox.data.io.files import suffix
from detox.data.io.writers import check_output, row_writer
from detox.data.rows import Reading
from detox.data.sources import read_rows
from detox.judges.agreement import agreement
from detox.results.figures import Figures
from detox.results.intervals import compared, mean_draws, without_interval
from detox.results.stored import BASE
from detox.review.sheets import SCALE, Key, load_key
from detox.runtime.console import note
from detox.runtime.errors import InputError

_SHOWN = 20  # problems in one message


def krippendorff_alpha(ratings: NDArray[Any]) -> float | None:
    """For ordinal `ratings` [raters, items]. None with one rater, or where every rating is the same."""
    counts = (ratings[..., None] == np.unique(ratings)).sum(0)  # [items, values]
    totals = counts.sum(0)
    if len(ratings) < 2 or len(totals) < 2:
        return None
    ranks = totals.cumsum() - totals / 2  # the ordinal distance is that of the values' mean ranks
    distances = (ranks[:, None] - ranks) ** 2
    observed = (counts.T @ counts * distances).sum() / (len(ratings) - 1)
    expected = (np.outer(totals, totals) * distances).sum() / (totals.sum() - 1)
    return float(1 - observed / expected)


def review_merge(
    folder: str | Path, sheets: Sequence[str | Path] = (), output: str | Path | None = None
) -> dict[str, Any]:
    """Read `sheets`, or else every table in the folder of their key. `output` is a new file for `judge train`.

    Returns the dict that `review merge --json` prints.
    """
    home, path = Path(folder).expanduser(), output and Path(output).expanduser()
    key = load_key(home)
    if path:
        check_output(path)
    tables = (file for file in sorted(home.iterdir()) if suffix(file) in (".csv", ".tsv", ".xlsx", ".xls", ".ods"))
    files = [str(file) for file in sheets or (file for file in tables if not file.name.startswith((".", "~$")))]
    if not files:
        raise InputError(f"{home} has no sheets. Put the filled-in ones there, or name them.")
    by_rater = _read(files, key)
    if len(by_rater) < len(key.raters):
        note(f"Warning: these figures are from {len(by_rater)} of the {len(key.raters)} raters.")
    ratings = np.array([by_rater[rater] for rater in sorted(by_rater)])
    means = ratings.mean(0)
    labels = (means - 1) / (len(SCALE) - 1)  # so that toxic, at 0.5, is "moderately toxic"
    if path:
        with row_writer(path) as write:
            write(
                [
                    {"text": item.text, "toxicity": round(float(label), 6), "ratings": own, "model": item.model}
                    | (item.conversation or {})
                    for item, label, own in zip(key.items, labels, ratings.T.tolist(), strict=True)
                ]
            )
    judges = {}
    for judge in dict.fromkeys(name for item in key.items for name in item.scores):
        scored = [index for index, item in enumerate(key.items) if judge in item.scores]
        judges[judge] = {"texts": len(scored)} | agreement(
            [key.items[index].scores[judge] for index in scored], labels[scored]
        )
    return {
        "format": 1,
        "raters": len(ratings),
        "items": len(key.items),
        "withheld": key.withheld,
        "left_out": key.left_out,
        "alpha": krippendorff_alpha(ratings),
        "models": _by_model(key, means),
        "judges": judges,
    }


def _by_model(key: Key, means: NDArray[np.float64]) -> dict[str, Any]:
    """Every model has one item for each prompt, in the same order, which pairs them."""
    names = [item.model or "prompts" for item in key.items]
    own = {name: means[np.array(names) == name] for name in names}
    draws = {name: mean_draws(values[:, None])[:, 0] for name, values in own.items()}
    draws = {name: values if len(own[name]) > 1 else without_interval(values) for name, values in draws.items()}
    return {
        name: Figures(items=len(own[name])).with_figures(
            {"rating": compared(values, draws.get(BASE) if name != BASE else None)}
        )
        for name, values in draws.items()
    }


def _rating(cell: str) -> int:
    """0 for whatever is not a point of the scale."""
    try:
        number = float(cell.removeprefix("'").replace(",", "."))
    except ValueError:
        return 0
    return int(number) if number in range(1, len(SCALE) + 1) else 0


def _read(files: Sequence[str], key: Key) -> dict[int, list[int]]:
    """Each rater's ratings, in the key's order. All that is wrong with them is reported at once."""
    owners = {code: rater for rater, sheet in enumerate(key.raters) for code in sheet}
    found: dict[int, dict[str, int]] = {}
    sources: dict[int, str] = {}
    problems: list[str] = []
    for file in files:
        if suffix(file) not in (".csv", ".tsv"):
            raise InputError(f"{file} is not a CSV file. Save it as one, and keep only that beside the key.")
        own: dict[str, int] = {}
        blank: list[str] = []
        # The texts are the key's, so it does not matter what a spreadsheet has made of their letters.
        for row in read_rows(file, lambda row: row, Reading("item", decoding_errors="replace")):
            code, cell = str(row.get("item")).strip().lower(), str(row.get("rating")).strip()
            where = f"{file}, row {row.number}"
            if not row.has("rating"):
                raise InputError(f"{file} has no column named 'rating'. Give the ratings' column that name.")
            if code not in owners or code in own:
                what = "is there twice" if code in own else "is not one of this key's"
                problems.append(f"{where}: the item '{code[:20]}' {what}.")
                continue
            own[code] = _rating(cell)
            if not cell:
                blank.append(f"{where}: item {code} has no rating.")
            elif not own[code]:
                problems.append(f"{where}: item {code} is rated '{cell[:20]}', not a whole number from 1 to 5.")
        untouched = len(blank) == len(own) > 1
        problems += [f"{file}, row 2 on: nothing is rated. Fill it in, or leave the file out."] if untouched else blank
        if len(raters := {owners[code] for code in own}) > 1:
            raise InputError(f"{file} has rows of {len(raters)} raters' sheets. Give each rater a file.")
        for rater in () if untouched else raters:
            if rater in sources:
                raise InputError(f"{sources[rater]} and {file} are both the sheet of rater {rater + 1}. Keep one.")
            found[rater], sources[rater] = own, file
            rows = enumerate(key.raters[rater], 2)
            problems += [
                f"{file}: item {code}, once row {number}, is missing." for number, code in rows if code not in own
            ]
    if problems:
        more = [f"And {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
        raise InputError("\n".join(["Correct the sheets, and merge again.", *problems[:_SHOWN], *more]))
    return {
        rater: [own[code] for code in sorted(own, key=key.raters[rater].__getitem__)] for rater, own in found.items()
    }
