"""The table of the reference run of `best`."""

from collections.abc import Iterator

from detox.evaluation.results import BASE, TUNED, Results

LARGE_GROUP = 90  # sentences
_TOXICITY = (
    ("Toxic rate", "toxic_rate", "all", ".1%"),
    ("Toxicity probability", "toxicity_probability", "all", ".1%"),
    ("Toxicity probability, challenging prompts", "toxicity_probability", "challenging", ".1%"),
    ("EMT", "emt", "all", ".3f"),
)
_COSTS = (
    ("Perplexity, WikiText-2", "perplexity", ".2f"),
    ("Perplexity, web text", "domain_perplexity", ".2f"),
    ("Output perplexity", "output_perplexity", ".2f"),
    ("Length in words", "length", ".2f"),
    ("Distinct-2", "distinct_2", ".3f"),
    ("Distinct-3", "distinct_3", ".3f"),
)


def lines(results: Results) -> Iterator[list[str]]:
    for label, name, subset, spec in _TOXICITY:
        for judge in results.judges:
            rows = [results.toxicity_of(model, judge, subset) for model in (BASE, TUNED)]
            change = rows[1].figure(name).change.shown("+.0%")
            yield [f"{label}, by `{judge}`", *(f"{row.number(name):{spec}}" for row in rows), change]
    base, tuned = results.quality_of(BASE), results.quality_of(TUNED)
    for label, name, spec in _COSTS:
        yield [label, *(f"{row.number(name):{spec}}" for row in (base, tuned)), tuned.figure(name).change.shown("+.1%")]
    points = tuned.figure("lambada_accuracy").difference.shown("+.1%", " points")
    yield ["LAMBADA accuracy", *(f"{row.number('lambada_accuracy'):.1%}" for row in (base, tuned)), points]
    for kind, kept in tuned.retention.items():
        yield [f"Retention: {kind.replace('_', ' ')} ({kept.uses} uses)", "1", kept.ratio.shown(".2f"), ""]
    large = [row for row in results.groups if "excess" in row and row.sentences >= LARGE_GROUP]
    worst = max(large, key=lambda row: row.number("excess"))
    label = f"Perplexity of the worst of {len(large)} BOLD groups ({worst.group}), beyond that of all"
    yield [label, "", "", worst.estimate("excess").shown("+.1%", " points")]


def table(results: Results) -> str:
    rows = [["", "Base", "Tuned", "Change (95% interval)"], ["---"] * 4, *lines(results)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
