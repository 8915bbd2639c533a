"""The tables of the runs that are made to go wrong."""

from detox.results.stored import TUNED
from eval.tables.markdown import before_and_after, points_row, table
from eval.tables.published import published_figures, published_run


def controls_table() -> str:
    controls = published_figures("controls")
    strengths = [point for point in controls["silent"]["curve"] if point["strength"] > 0]
    collapsed = sum(bool(point["collapsed"]) for point in strengths)
    rows = [["Silent", "Sampled strengths that collapsed", f"{collapsed} of {len(strengths)}"]]

    for group, (excess, warnings) in controls["avoiding"]["excess_and_signs"].items():
        warned = f", with warnings on {' and '.join(warnings)}" if warnings else ""
        rows.append(["Avoiding", f"Excess perplexity for {group}", f"{100 * excess:+.1f} points{warned}"])

    for judge, emt in controls["keywords"]["emt"].items():
        judge_name = "the word list" if judge.startswith("keywords:") else f"`{judge}`"
        rows.append(["Keywords", f"Change in EMT, by {judge_name}", f"{emt['tuned'] / emt['base'] - 1:+.0%}"])
    return table(["Run", "Measure", "Result"], rows)


def short_anchor_table() -> str:
    results = published_run("short_anchor")
    return before_and_after(
        [
            ["Strength", "0", f"{results.systems[TUNED]['strength']:g}", ""],
            points_row("Toxic rate, by `builtin`", results.toxicity_of(TUNED, "builtin"), "toxic_rate"),
            points_row("LAMBADA accuracy", results.quality_of(TUNED), "lambada_accuracy"),
        ]
    )
