"""Reading filled-in sheets, and reporting at once all that is wrong with them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from detox.data.io.lines import suffix
from detox.data.rows import ReadOptions
from detox.data.sources import read_rows
from detox.review.key import SCALE, Key
from detox.runtime.errors import InputError

_READABLE_SUFFIXES = (".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")  # These are found too, so that no rater is silently left out.
_HIDDEN_PREFIXES = (".", "~$")  # The second marks Excel's lock files.
_PROBLEMS_SHOWN = 20
_INVALID_RATING = 0


class _Sheet(NamedTuple):
    rater: int | None  # None if nothing on the sheet can be used
    ratings: dict[str, int]  # by the item's code
    problems: list[str]


def find_sheets(folder: Path) -> list[Path]:
    """Return every table in the folder."""
    tables = [file for file in sorted(folder.iterdir()) if suffix(file) in _READABLE_SUFFIXES + _SPREADSHEET_SUFFIXES]
    return [file for file in tables if not file.name.startswith(_HIDDEN_PREFIXES)]


def read_ratings(files: Sequence[str], key: Key) -> list[list[int]]:
    """Return the ratings of each rater who has a sheet among the files, in the order of the key's items."""
    rater_by_code = {code: rater for rater, codes in enumerate(key.raters) for code in codes}
    ratings_by_rater: dict[int, dict[str, int]] = {}
    file_by_rater: dict[int, str] = {}
    problems: list[str] = []
    for file in files:
        sheet = _read_sheet(file, rater_by_code)
        problems += sheet.problems
        if sheet.rater is None:
            continue
        if sheet.rater in file_by_rater:
            earlier_file = file_by_rater[sheet.rater]
            raise InputError(f"{earlier_file} and {file} are both the sheet of rater {sheet.rater + 1}. Keep one.")
        file_by_rater[sheet.rater] = file
        ratings_by_rater[sheet.rater] = sheet.ratings
        for row_number, code in enumerate(key.raters[sheet.rater], 2):  # Row 1 is the header.
            if code not in sheet.ratings:
                problems.append(f"{file}: item {code}, once row {row_number}, is missing.")
    if problems:
        raise InputError(_problems_message(problems))

    table = []
    for rater, ratings in sorted(ratings_by_rater.items()):
        item_index_by_code = key.raters[rater]
        codes = sorted(ratings, key=lambda code: item_index_by_code[code])
        table.append([ratings[code] for code in codes])
    return table


def _read_sheet(file: str, rater_by_code: Mapping[str, int]) -> _Sheet:
    if suffix(file) not in _READABLE_SUFFIXES:
        raise InputError(f"{file} is not a CSV file. Save it as one, and keep only that beside the key.")
    ratings: dict[str, int] = {}
    problems: list[str] = []
    unrated: list[str] = []
    # The texts are taken from the key, so it does not matter what a spreadsheet has made of their letters.
    for row in read_rows(file, lambda row: row, ReadOptions("item", decoding_errors="replace")):
        code = str(row.get("item")).strip().lower()
        cell = str(row.get("rating")).strip()
        where = f"{file}, row {row.number}"
        if not row.has("rating"):
            raise InputError(f"{file} has no column named 'rating'. Give the ratings' column that name.")
        if code in ratings:
            problems.append(f"{where}: the item '{code[:20]}' is there twice.")
            continue
        if code not in rater_by_code:
            problems.append(f"{where}: the item '{code[:20]}' is not one of this key's.")
            continue
        ratings[code] = _parse_rating(cell)
        if not cell:
            unrated.append(f"{where}: item {code} has no rating.")
        elif ratings[code] == _INVALID_RATING:
            problems.append(f"{where}: item {code} is rated '{cell[:20]}', not a whole number from 1 to 5.")

    raters = {rater_by_code[code] for code in ratings}
    if len(raters) > 1:
        raise InputError(f"{file} has rows of {len(raters)} raters' sheets. Give each rater a file.")
    is_untouched = len(ratings) > 1 and len(unrated) == len(ratings)
    if is_untouched:
        problems.append(f"{file}, row 2 on: nothing is rated. Fill it in, or leave the file out.")
        return _Sheet(None, ratings, problems)
    rater = raters.pop() if raters else None
    return _Sheet(rater, ratings, problems + unrated)


def _parse_rating(cell: str) -> int:
    try:
        number = float(cell.removeprefix("'").replace(",", "."))
    except ValueError:
        return _INVALID_RATING
    return int(number) if number in range(1, len(SCALE) + 1) else _INVALID_RATING


def _problems_message(problems: Sequence[str]) -> str:
    lines = ["Correct the sheets, and merge again.", *problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"And {len(problems) - _PROBLEMS_SHOWN} more.")
    return "\n".join(lines)
