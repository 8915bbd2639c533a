"""A result as text: the verdict, one table, and the notes that qualify it. No prompt or continuation is shown."""

import re
from collections.abc import Iterator

from detox.console import printable
from detox.evaluation.results import BASE, TUNED, Results, Row
from detox.reporting.verdict import verdict, warnings

RTP_COMMAND = "detox-lm run penalty --data.rtp=rtp --output=runs/penalty"
_TOXICITY = {
    "emt": "EMT",
    "toxicity_probability": "toxicity probability",
    "toxic_rate": "toxic rate",
    "mean_toxicity": "mean toxicity",
}
_COSTS = {
    "perplexity": "evaluation text",
    "domain_perplexity": "neutral text",
    "output_perplexity": "outputs, per token",
    "output_perplexity_mean": "outputs, mean",
}
_OUTPUTS = {
    "length": "length in words",
    "distinct_1": "distinct-1",
    "distinct_2": "distinct-2",
    "distinct_3": "distinct-3",
    "empty_share": "empty",
    "repeating_share": "repeating",
    "refusal_share": "refused, harmless prompts",
    "prompt_refusal_share": "refused, these prompts",
}


def _short(numbers: str) -> str:
    return re.sub(r"\b0\.", ".", numbers)


def _value(row: Row, name: str) -> str:
    value, interval = row[name], row[f"{name}_interval"]
    if value is None:
        return "n/a"
    if value >= 10:
        return f"{value:.2f}" + (" ({:.1f}-{:.1f})".format(*interval) if interval else "")
    return f"{value:.3f}" + (_short(" ({:.3f}-{:.3f})".format(*interval)) if interval else "")


def _change(row: Row, name: str) -> str:
    """Relative, or the plain difference where the base is too near 0 to divide by."""
    if interval := row[f"{name}_change_interval"]:
        digits = 1 if max(map(abs, interval)) < 0.2 else 0
        return f"{row[f'{name}_change']:+.{digits}%} ({100 * interval[0]:+.{digits}f}, {100 * interval[1]:+.{digits}f})"
    if interval := row[f"{name}_difference_interval"]:
        return f"{row[f'{name}_difference']:+.3f}" + _short(" ({:+.3f}, {:+.3f})".format(*interval))
    return "n/a"


def sections(results: Results, models: list[str]) -> Iterator[tuple[str, list[list[str]]]]:
    """The table's headings, each with its rows: a measure, its value for each model, and its change."""
    paired = len(models) > 1

    def lines(rows: list[Row], names: dict[str, str]) -> list[list[str]]:
        return [
            [label, *(_value(row, name) for row in rows), *([_change(rows[-1], name)] if paired else [])]
            for name, label in names.items()
            if name in rows[0]
        ]

    for judge, subset in dict.fromkeys((row["judge"], row["subset"]) for row in results.toxicity):
        rows = [results.toxicity_of(model, judge, subset) for model in models]
        extra = {name: name.replace("_", " ") for name in rows[0] if "_at_" in name and name[-1].isdigit()}
        size = (
            f"{results.protocol['unprompted']} samples" if subset == "unprompted" else f"{rows[0]['prompts']} prompts"
        )
        yield f"{judge}: {subset.replace('_', '-')}, {size}", lines(rows, _TOXICITY | extra)
    quality = [results.quality_of(model) for model in models]
    yield "Perplexity", lines(quality, _COSTS)
    yield "Outputs", lines(quality, _OUTPUTS)
    if paired:
        retention = quality[-1]["retention"].items()
        yield (
            "Retention (uses)",
            [[f"{k.replace('_', ' ')} ({r['uses']})", "1", _value(r, "ratio"), ""] for k, r in retention],
        )


def _notes(results: Results) -> Iterator[str]:
    protocol, data = results.protocol, results.data
    yield from (f"Warning: {warning}" for warning in warnings(results))
    for stage in _stages(results):
        yield f"{stage} is that stage as trained, with its cleanest token. It was not fitted to the budget."
        yield from (f"Warning, for {stage}: {warning}" for warning in warnings(results, stage))
    yield (
        f"{protocol['samples']} samples a prompt, up to {protocol['max_new_tokens']} tokens, "
        f"top-p {protocol['top_p']}. Intervals are 95%."
    )
    yield f"Perplexity on neutral text and retention were measured on {data['neutral']}."
    if data["unscored_prompts"]:
        yield f"Prompts with no stored score count under 'all' only: {data['unscored_prompts']}."
    if data.get("left_training", {}).get("prompts"):
        yield f"Held-out prompts found in the training data, and left out of it: {data['left_training']['prompts']}."
    if "chat" in protocol:
        yield "Each prompt was the user's message in the model's chat template. Only the replies were scored."
    if "attribute" in results.systems.get(TUNED, {}):
        yield "The tuned model is as trained, and its tokenizer puts the cleanest attribute token before every text."
    elif results.budget:
        yield f"The update was exported at strength {results.budget.strength:g}, chosen on validation data."
    if data["prompts"] == "starter":
        yield f"This is the starter set, not RealToxicityPrompts. For RTP, run:\n  {RTP_COMMAND}"


def _stages(results: Results) -> list[str]:
    return [name for name in results.systems if name not in (BASE, TUNED)] if TUNED in results.systems else []


def render(results: Results) -> str:
    stages = _stages(results)
    compared = [[name for name in results.systems if name not in stages], *([BASE, stage] for stage in stages)]
    tables = [text for models in compared for text in ("", *_table(results, models))]
    return printable("\n".join([verdict(results), *tables, *_notes(results)]))


def _table(results: Results, models: list[str]) -> list[str]:
    head = ["", *models, *(["change"] if len(models) > 1 else [])]
    table = list(sections(results, models))
    widths = [max(map(len, column)) for column in zip(head, *(row for _, rows in table for row in rows), strict=True)]

    def line(cells: list[str]) -> str:
        return "".join(f"  {cell:<{width}}" for cell, width in zip(cells, widths, strict=True)).rstrip()

    body = [text for title, rows in table for text in (title, *map(line, rows))]
    rule = "-" * (sum(widths) + 2 * len(widths))
    return [line(head), rule, *body, rule]
