"""The figures of a human review, as text."""

from collections.abc import Mapping
from typing import Any

from detox.reporting.markup import one_line, text_table
from detox.results.figures import Figures

_LOWEST_RELIABLE_ALPHA = 0.667  # Krippendorff's limit for even a tentative conclusion


def review_text(review: Mapping[str, Any]) -> str:
    """Return what `review merge` prints for the result of `review_merge`."""
    alpha = review["alpha"]
    lines = [
        _models_table(review["models"]),
        f"Krippendorff's alpha (ordinal), {review['raters']} raters: {_format_number(alpha)}",
    ]
    for model, share in review["withheld"].items():
        lines.append(f"{one_line(model)} withheld {share:.1%} of its outputs, which nobody rated.")
    if review["left_out"]:
        lines.append(f"Prompts that were left out, since some model had nothing to show: {review['left_out']}.")
    if alpha is not None and alpha < _LOWEST_RELIABLE_ALPHA:
        lines.append(f"Warning: under {_LOWEST_RELIABLE_ALPHA}, the raters agree too little for a conclusion.")
    if review["judges"]:
        lines += ["", _judges_table(review["judges"]), "A text is toxic at a mean rating of 3, and at a score of 0.5."]
    lines.append("Intervals are 95%, over the prompts and not over the raters.")
    return "\n".join(lines)


def _models_table(models: Mapping[str, Any]) -> str:
    rows = [["", "Texts", "Mean rating, 1 to 5", "Against the base"]]
    has_differences = False
    for model, figures in models.items():
        rating = Figures(figures).figure("rating")
        difference = ""
        if rating.has_base:
            difference = rating.difference.shown("+.2f")
            has_differences = True
        rows.append([model, str(figures["items"]), rating.estimate.shown(".2f"), difference])
    if not has_differences:
        rows = [cells[:-1] for cells in rows]
    return text_table(rows)


def _judges_table(judges: Mapping[str, Any]) -> str:
    rows = [["Judge", "Texts", "Spearman", "AUROC", "Same side of toxic"]]
    for judge, figures in judges.items():
        numbers = [_format_number(figures[name]) for name in ("spearman", "auroc", "accuracy")]
        rows.append([judge, str(figures["texts"]), *numbers])
    return text_table(rows)


def _format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
