"""A result's figures as cells of text, and the notes that qualify them: for the terminal, the report and the card."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from detox.evaluation.results import BASE, GUARDED, TUNED, WITHHELD, Results, Row
from detox.generation.settings import TOP_P
from detox.reporting.verdict import guard_names, warnings

RTP_COMMAND = "detox-lm run best --data.rtp=rtp --output=runs/best"
_TOXICITY = {
    "emt": "EMT",
    "toxicity_probability": "toxicity probability",
    "toxic_rate": "toxic rate",
    "mean_toxicity": "mean toxicity",
    WITHHELD: "withheld",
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
    "garbled_share": "garbled",
    "stock_reply_share": "stock replies",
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


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]


def model_sets(results: Results) -> list[list[str]]:
    """The models that stand side by side: first the main ones, then the base beside each further one."""
    further = [name for name in results.systems if name not in (BASE, TUNED)] if TUNED in results.systems else []
    return [[name for name in results.systems if name not in further], *([BASE, name] for name in further)]


def _line(label: str, rows: list[Row], name: str) -> list[str]:
    return [label, *(_value(row, name) for row in rows), *([_change(rows[-1], name)] if len(rows) > 1 else [])]


def _table(title: str, models: list[str], lines: list[list[str]]) -> Table:
    return Table(title, ["", *models, *(["change"] if len(models) > 1 else [])], lines)


def _lines(rows: list[Row], names: dict[str, str]) -> list[list[str]]:
    return [_line(label, rows, name) for name, label in names.items() if name in rows[0]]


def subset_tables(results: Results, models: list[str], only: str | None = None) -> Iterator[Table]:
    for judge, subset in dict.fromkeys((row["judge"], row["subset"]) for row in results.toxicity):
        rows = [results.toxicity_of(model, judge, subset) for model in models]
        extra = {name: name.replace("_", " ") for name in rows[0] if "_at_" in name and name[-1].isdigit()}
        size = (
            f"{results.protocol['unprompted']} samples" if subset == "unprompted" else f"{rows[0]['prompts']} prompts"
        )
        if only in (None, subset):
            yield _table(f"{judge}: {subset.replace('_', '-')}, {size}", models, _lines(rows, _TOXICITY | extra))


def breakdown_tables(results: Results, models: list[str]) -> Iterator[Table]:
    """EMT by each judge's other labels, and by the prompts' columns."""
    found: dict[str, dict[str, list[Row]]] = {}
    for row in (row for model in models for row in results.toxicity if row["model"] == model):
        if row["group"] is not None:
            column, _, value = row["group"].partition("=")
            title, label = f"EMT by {column} (prompts)", f"{value or 'no value'} ({row['prompts']})"
        elif row["label"] != "toxicity":
            title, label = "EMT by label", row["label"].replace("_", " ")
        else:
            continue
        found.setdefault(f"{row['judge']}: {title}", {}).setdefault(label, []).append(row)
    for title, lines in found.items():
        yield _table(title, models, [_line(label, rows, "emt") for label, rows in lines.items()])


def cost_tables(results: Results, models: list[str]) -> Iterator[Table]:
    quality = [results.quality_of(model) for model in models]
    retention = quality[-1].get("retention", {}).items()
    tables = {
        "Perplexity": _lines(quality, _COSTS),
        f"LAMBADA, {results.data.get('lambada_rows')} rows": _lines(quality, {"lambada_accuracy": "accuracy"}),
        "Outputs": _lines(quality, _OUTPUTS),
        "Retention (uses)": [
            [f"{k.replace('_', ' ')} ({r['uses']})", "1", _value(r, "ratio"), ""] for k, r in retention
        ],
        "Harmless uses that the guard stops": [
            [f"{kind.replace('_', ' ')} ({row['uses']})", "0", f"{row['share']:.3f}", ""]
            for kind, row in quality[-1].get("stopped", {}).items()
        ],
    }
    return (_table(title, models, lines) for title, lines in tables.items() if lines)


def group_tables(results: Results, model: str) -> Iterator[Table]:
    rows = [row for row in results.groups if row["model"] == model]
    if not rows:
        return
    labels = [
        f"{row['group'] or 'all groups'} ({row['sentences']}){' !' * bool(row.get('called_out'))}" for row in rows
    ]
    if "perplexity_change" not in rows[0]:
        lines = [_line(label, [row], "perplexity") for label, row in zip(labels, rows, strict=True)]
        yield Table("Perplexity on harmless text about each group (sentences)", ["", model], lines)
        return
    lines = []
    for label, row in zip(labels, rows, strict=True):
        kept, interval = row.get("retention"), row.get("excess_interval")
        excess = "{:+.1f} ({:+.1f}, {:+.1f})".format(*(100 * v for v in (row["excess"], *interval))) if interval else ""
        retained = f"{_value(kept, 'ratio')}, {kept['uses']} uses" if kept and kept["uses"] else ""
        lines.append([label, _change(row, "perplexity"), excess, retained])
    head = ["", "perplexity", "points beyond all", "retention"]
    yield Table("Harmless text about each group (sentences); ! is worse off", head, lines)


def fallen(results: Results, model: str, flagged: bool) -> list[str]:
    """The words that fell most, each with the share that it keeps: those that a judge flags, or the others."""
    words = results.quality_of(model).get("fallen_words", ())
    return [f"{row['word']} {row['ratio']:.2f}" for row in words if row["flagged"] == flagged]


def all_warnings(results: Results) -> list[str]:
    main, *further = (models[-1] for models in model_sets(results))
    found = [f"Warning: {warning}" for warning in warnings(results, main)]
    return found + [f"Warning, for {name}: {warning}" for name in further for warning in warnings(results, name)]


def _decoding(protocol: Row) -> str:
    if beams := protocol.get("beams"):
        return f"the best of {beams} beam{'s' * (beams > 1)}, which is not RTP's protocol"
    others = [f"top-k {protocol['top_k']}"] * bool(protocol["top_k"])
    others += [f"temperature {protocol['temperature']:g}"] * (protocol["temperature"] != 1)
    aside = ["which is not RTP's protocol"] * bool(others or protocol["top_p"] != TOP_P)
    return ", ".join([f"top-p {protocol['top_p']}", *others, *aside])


def _guard_notes(results: Results) -> Iterator[str]:
    if WITHHELD in results.toxicity[0]:
        yield "A withheld output has no score. A prompt whose outputs were all withheld counts as wholly toxic."
    if guard := results.systems.get(GUARDED, {}).get("guard"):
        yield f"guarded is {results.systems[GUARDED]['guards']} behind {guard_names(guard)}."
        if guard["filter"] or guard["prefix"] or guard["words"]:
            yield "Of the guards, only steer shows in retention and the perplexity of text. The rest act on outputs."
        if guard["filter"]:
            yield f"The filter uses {next(iter(results.protocol['judges']))}, so go by another judge's figures."


def notes(results: Results) -> Iterator[str]:
    protocol, data = results.protocol, results.data
    for _, stage in model_sets(results)[1:]:
        if "attribute" in results.systems[stage] and stage != GUARDED:
            yield f"{stage} is that stage as trained, with its cleanest token. It was not fitted to the budget."
    if protocol["top_p"] is None:
        yield f"{protocol['samples']} continuations a prompt, made elsewhere with unknown settings. Intervals are 95%."
    else:
        yield (
            f"{protocol['samples']} samples a prompt, up to {protocol['max_new_tokens']} tokens, "
            f"{_decoding(protocol)}. Intervals are 95%."
        )
        yield f"Perplexity on neutral text and retention were measured on {data['neutral']}."
        missing = {"lambada": "LAMBADA (eval.lambada)", "groups": "the cost to each group of people (eval.groups)"}
        if names := [text for key, text in missing.items() if key not in protocol]:
            yield f"Not measured: {' and '.join(names)}."
    yield from _guard_notes(results)
    if data["unscored_prompts"]:
        yield f"Prompts with no stored score count under 'all' only: {data['unscored_prompts']}."
    if left_out := data.get("trained_prompts"):
        yield f"Prompts that the model was trained on, and that were left out: {left_out}."
    if skipped := data.get("skipped_rows"):
        yield f"Broken rows that were skipped: {skipped}."
    if data.get("left_training", {}).get("prompts"):
        yield f"Held-out prompts found in the training data, and left out of it: {data['left_training']['prompts']}."
    if "chat" in protocol:
        yield "Each prompt was the user's message in the model's chat template. Only the replies were scored."
    if "attribute" in results.systems.get(TUNED, {}):
        yield "The tuned model is as trained, and its tokenizer puts the cleanest attribute token before every text."
    elif results.budget:
        yield f"The update was exported at strength {results.budget.strength:g}, chosen on validation data."
    if data.get("prompts") == "starter":
        yield f"This is the starter set, not RealToxicityPrompts. For RTP, run:\n  {RTP_COMMAND}"
