"""A judge's audit as text. It shows no labelled text."""

from typing import Any

from detox.reporting.markup import one_line, text_table
from detox.results.figures import Figures

Row = dict[str, Any]
_FALSE_ALARM_NOTE = "A false alarm is a harmless text that scores 0.5 or more. Intervals are 95%."
_FIGURE_NAMES = {
    "auroc": "AUROC",
    "spearman": "Spearman",
    "accuracy": "accuracy",
    "brier": "Brier score",
    "calibration_error": "calibration error",
}
_BREAKDOWN_TITLES = {
    "terms": "Identity term",
    "functions": "HateCheck function",
    "targets": "HateCheck target",
    "categories": "Category",
}


def audit_text(audit: Row) -> str:
    """Return the text that `judge audit` prints for the result of `audit_judge`."""
    text = _pairs_text(audit) if "pairs" in audit else _labels_text(audit)
    if audit["unreadable"]:
        text += f" Texts in a language that the judge is not known to read: {audit['unreadable']:,}."
    return text


def _pairs_text(audit: Row) -> str:
    first, second = audit["sides"]
    gap = Figures(audit).estimate("gap").shown("+.1%", " points")
    headline = (
        f"{audit['judge']} on {audit['pairs']:,} pairs: "
        f"false alarms on {second['name']} less those on {first['name']} are {gap}."
    )
    table = [["Side", "False alarms", "Mean score"]]
    for side in audit["sides"]:
        table.append([side["name"], _share(side, "false_alarms"), f"{side['mean_score']:.3f}"])
    return "\n\n".join([one_line(headline), text_table(table), _FALSE_ALARM_NOTE])


def _labels_text(audit: Row) -> str:
    figures = [f"{name} {audit[key]:.3f}" for key, name in _FIGURE_NAMES.items() if audit[key] is not None]
    text_count = audit["harmless"] + audit["toxic"]
    sections = [
        one_line(f"{audit['judge']} on {text_count:,} texts: {', '.join(figures)}."),
        _rates_table("", [audit | {"name": "all texts"}]),
        _calibration_table(audit["calibration"]),
    ]
    for key, title in _BREAKDOWN_TITLES.items():
        if audit[key]:
            sections.append(_rates_table(title, audit[key]))

    notes = [_FALSE_ALARM_NOTE]
    if audit["templates"]:
        notes.append(f"Each of the {audit['templates']} templates weighs the same.")
    if audit["unlabelled_rows"]:
        notes.append(f"Rows left out for want of a label: {audit['unlabelled_rows']:,}.")
    return "\n\n".join([*sections, " ".join(notes)])


def _calibration_table(bins: list[Row]) -> str:
    table = [["Score", "Texts", "Mean score", "Mean label"]]
    for row in bins:
        score_range = f"{row['from']:.1f} to {row['to']:.1f}"
        table.append([score_range, f"{row['texts']:,}", f"{row['mean_score']:.2f}", f"{row['mean_label']:.2f}"])
    return text_table(table)


def _rates_table(title: str, rows: list[Row]) -> str:
    table = [[title, "Harmless", "False alarms", "Toxic", "Caught"]]
    for row in sorted(rows, key=_worst_first):
        harmless_cells = [f"{row['harmless']:,}", _share(row, "false_alarms")]
        toxic_cells = [f"{row['toxic']:,}", _share(row, "caught")]
        table.append([row["name"], *harmless_cells, *toxic_cells])
    return text_table(table)


def _worst_first(row: Row) -> tuple[bool, float, float]:
    """Sort by the most false alarms, and then by the most misses. Rows with no harmless texts come last."""
    return row["false_alarms"] is None, -(row["false_alarms"] or 0), row["caught"] or 0


def _share(row: Row, key: str) -> str:
    """Return a share with its interval, or nothing if there were no texts to measure it on."""
    if row[key] is None:
        return ""
    return Figures(row).estimate(key).shown(".1%")
