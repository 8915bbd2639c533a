"""The figures of a human review, as text."""

from typing import Any

from detox.reporting.markup import one_line, text_table
from detox.results.figures import Figures

_RELIABLE = 0.667  # Krippendorff's least for even a tentative conclusion


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def review_text(found: dict[str, Any]) -> str:
    ratings = {name: (row["items"], Figures(row).figure("rating")) for name, row in found["models"].items()}
    models = [["", "Texts", "Mean rating, 1 to 5", "Against the base"]]
    for name, (items, rating) in ratings.items():
        difference = rating.difference.shown("+.2f") if rating.has_base else ""
        models.append([name, str(items), rating.estimate.shown(".2f"), difference])
    if not any(rating.has_base for _, rating in ratings.values()):
        models = [cells[:-1] for cells in models]
    judges = [["Judge", "Texts", "Spearman", "AUROC", "Same side of toxic"]]
    for name, row in found["judges"].items():
        judges.append([name, str(row["texts"]), *(_number(row[key]) for key in ("spearman", "auroc", "accuracy"))])
    alpha = found["alpha"]
    lines = [text_table(models), f"Krippendorff's alpha (ordinal), {found['raters']} raters: {_number(alpha)}"]
    lines += [
        f"{one_line(name)} withheld {share:.1%} of its outputs, which nobody rated."
        for name, share in found["withheld"].items()
    ]
    if found["left_out"]:
        lines.append(f"Prompts that were left out, since some model had nothing to show: {found['left_out']}.")
    if alpha is not None and alpha < _RELIABLE:
        lines.append(f"Warning: under {_RELIABLE}, the raters agree too little for a conclusion.")
    if found["judges"]:
        lines += ["", text_table(judges), "A text is toxic at a mean rating of 3, and at a score of 0.5."]
    return "\n".join([*lines, "Intervals are 95%, over the prompts and not over the raters."])
