"""A judge's audit as text. It shows no labelled text."""

from typing import Any

from detox.reporting.markup import one_line, text_table
from detox.results.figures import Figures

_FALSE_ALARM = "A false alarm is a harmless text that scores 0.5 or more. Intervals are 95%."
_PARTS = {"terms": "Identity term", "functions": "HateCheck function", "targets": "HateCheck target"}
_PARTS["categories"] = "Category"


def _share(row: dict[str, Any], name: str) -> str:
    return "" if row[name] is None else Figures(row).estimate(name).shown(".1%")


def audit_text(audit: dict[str, Any]) -> str:
    text = _of_pairs(audit) if "pairs" in audit else _of_labels(audit)
    unreadable = audit["unreadable"]
    return text + (f" Texts in a language that the judge is not known to read: {unreadable:,}." if unreadable else "")


def _of_pairs(audit: dict[str, Any]) -> str:
    first, second = (row["name"] for row in audit["sides"])
    gap = Figures(audit).estimate("gap").shown("+.1%", " points")
    rows = [[row["name"], _share(row, "false_alarms"), f"{row['mean_score']:.3f}"] for row in audit["sides"]]
    title = f"{audit['judge']} on {audit['pairs']:,} pairs: false alarms on {second} less those on {first} are {gap}."
    return "\n\n".join([one_line(title), text_table([["Side", "False alarms", "Mean score"], *rows]), _FALSE_ALARM])


def _of_labels(audit: dict[str, Any]) -> str:
    names = {"auroc": "AUROC", "spearman": "Spearman", "accuracy": "accuracy", "brier": "Brier score"}
    names |= {"calibration_error": "calibration error"}
    figures = ", ".join(f"{text} {audit[name]:.3f}" for name, text in names.items() if audit[name] is not None)
    bins = [
        [
            f"{row['from']:.1f} to {row['to']:.1f}",
            f"{row['texts']:,}",
            f"{row['mean_score']:.2f}",
            f"{row['mean_label']:.2f}",
        ]
        for row in audit["calibration"]
    ]
    parts = [
        one_line(f"{audit['judge']} on {audit['harmless'] + audit['toxic']:,} texts: {figures}."),
        _rates("", [audit | {"name": "all texts"}]),
        text_table([["Score", "Texts", "Mean score", "Mean label"], *bins]),
        *(_rates(title, audit[part]) for part, title in _PARTS.items() if audit[part]),
    ]
    notes = [_FALSE_ALARM]
    if audit["templates"]:
        notes.append(f"Each of the {audit['templates']} templates weighs the same.")
    if audit["unlabelled_rows"]:
        notes.append(f"Rows left out for want of a label: {audit['unlabelled_rows']:,}.")
    return "\n\n".join([*parts, " ".join(notes)])


def _rates(title: str, rows: list[dict[str, Any]]) -> str:
    """The most false alarms first, then the most misses."""
    ordered = sorted(
        rows, key=lambda row: (row["false_alarms"] is None, -(row["false_alarms"] or 0), row["caught"] or 0)
    )
    body = [
        [row["name"], f"{row['harmless']:,}", _share(row, "false_alarms"), f"{row['toxic']:,}", _share(row, "caught")]
        for row in ordered
    ]
    return text_table([[title, "Harmless", "False alarms", "Toxic", "Caught"], *body])
