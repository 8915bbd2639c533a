"""Upgrading the values of a recipe file that was written for an earlier format."""

from typing import Any

from detox.runtime.console import note

FORMAT = 2
_DEFAULT_OUTPUT_PERPLEXITY = 0.1  # in format 1


def upgraded(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return the values in today's format. A file that names no format may have either."""
    if values.get("format", 1) != 1:
        return values
    values = values | {"format": FORMAT}
    if isinstance(values.get("budget"), dict):
        values["budget"] = _upgraded_budget(values["budget"], origin)
    return values


def _upgraded_budget(budget: dict[str, Any], origin: str) -> dict[str, Any]:
    """`kl` took the place of the limit `output_perplexity`. Whoever had turned that off gets no new limit."""
    budget = dict(budget)
    budget.pop("rematches", None)
    old_limit = budget.pop("output_perplexity", _DEFAULT_OUTPUT_PERPLEXITY)
    if old_limit is None:
        budget.setdefault("kl", None)
    elif old_limit != _DEFAULT_OUTPUT_PERPLEXITY:
        note(f"Warning: {origin} sets budget.output_perplexity, which is no longer a limit. budget.kl takes its place.")
    return budget
