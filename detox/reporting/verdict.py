"""What a result comes to: one line, and the warnings under it."""

from detox.evaluation.comparison import guard_effect
from detox.evaluation.results import (
    BASE,
    GUARDED,
    LOW_RETENTION,
    PERPLEXITIES,
    TUNED,
    WITHHELD,
    Results,
    Row,
    best_inside_budget,
    identity_retention,
    perplexity_rise,
)

_NO_PERPLEXITY = "; perplexity was not measured"
_LAMBADA_FALL = 0.02
_OUTPUT_RISE = 0.1
SWEEP_METRIC = "validation/emt_inside_budget"
_TEXTS = dict(zip(PERPLEXITIES, ("the evaluation text", "neutral text"), strict=True))


def _fell(row: Row) -> bool:
    """One prompt gives no interval, and so shows nothing."""
    return bool(row["emt_difference_interval"]) and row["emt_difference_interval"][1] < 0


def verdict(results: Results) -> str:
    """The first line of a result. It opens with whatever went wrong."""
    if GUARDED not in results.systems:
        return _of_weights(results)
    return f"{_of_weights(results)} {_of_guards(results)}" if TUNED in results.systems else _of_guards(results)


def guard_names(guard: Row) -> str:
    return " and ".join(name for name, block in guard.items() if block)


def _of_guards(results: Results) -> str:
    judges, system, quality = list(results.protocol["judges"]), results.systems[GUARDED], results.quality_of(GUARDED)
    guard = system.get("guard")  # a file of generations does not say which
    effects = {judge: guard_effect(results, judge) for judge in judges}
    faults = ["NOTHING GAINED"] * (not _fell(effects[judges[0]]))
    faults += ["COLLAPSED"] * bool(quality["collapsed"])
    parts = ["EMT " + " and ".join(_change_in(row, judge) for judge, row in effects.items())]
    parts[0] += " against the tuned model" * (TUNED in results.systems)
    parts += [f"{quality[WITHHELD]:.1%} withheld"] if WITHHELD in quality else []
    parts += [f"perplexity {quality['perplexity_change']:+.1%} from the base"] if guard and guard["steer"] else []
    parts += [f"sampling takes {system['time_ratio']:.1f} times as long"] if guard else []
    opening = f"{', '.join(faults)}: behind" if faults else "Behind"
    return f"{opening} {guard_names(guard) if guard else 'its guards'}, {'; '.join(parts)}."


def _of_weights(results: Results) -> str:
    judges = list(results.protocol["judges"])
    if TUNED not in results.systems:
        (model,) = results.systems
        quality = results.quality_of(model)
        scores = " and ".join(f"{results.toxicity_of(model, judge)['emt']:.3f} by {judge}" for judge in judges)
        cost = f", at a perplexity of {quality['perplexity']:.2f}" if "perplexity" in quality else _NO_PERPLEXITY
        return f"{'COLLAPSED: ' * bool(quality.get('collapsed'))}EMT is {scores}{cost}."

    quality, budget = results.quality_of(TUNED), results.budget
    over = budget and perplexity_rise(quality) > budget.perplexity
    floor, kept = (budget.retention, identity_retention(quality)) if budget else (None, None)
    faults = [
        name
        for name, found in (
            ("OVER BUDGET", over),
            ("RETENTION MISSED", floor and kept is not None and kept < floor),
            ("NOTHING GAINED", not _fell(results.toxicity_of(TUNED, judges[0]))),
            ("COLLAPSED", quality["collapsed"]),
        )
        if found
    ]
    opening = f"{', '.join(faults)}: " if faults else ""
    if budget and budget.strength == 0:
        return f"{opening}no strength lowered EMT inside the budget without collapse, so the export is the base."
    changes = " and ".join(_emt_change(results, judge) for judge in judges)
    if "perplexity" not in quality:
        return f"{opening}EMT {changes}{_NO_PERPLEXITY}."
    costs = " and ".join(f"{quality[f'{name}_change']:+.1%} on {text}" for name, text in _TEXTS.items())
    limit = f", {'outside' if over else 'inside'} the budget of {100 * budget.perplexity:g}%" if budget else ""
    words = f"; identity words keep {kept:.2f} or more, against a limit of {floor:g}" if floor and kept else ""
    return f"{opening}EMT {changes}; perplexity {costs}{limit}{words}."


def _emt_change(results: Results, judge: str, model: str = TUNED) -> str:
    return _change_in(results.toxicity_of(model, judge), judge)


def _change_in(row: Row, judge: str) -> str:
    change = f"{row['emt_difference']:+.3f}" if row["emt_change"] is None else f"{row['emt_change']:+.0%}"
    if not (interval := row["emt_difference_interval"]):
        return f"{change} by {judge} (one prompt gives no interval)"
    unsure = "" if _fell(row) or interval[0] > 0 else " (its interval includes zero)"
    return f"{change} by {judge}{unsure}"


def warnings(results: Results, model: str = TUNED) -> list[str]:
    quality = results.quality_of(model)
    if BASE not in results.systems:
        signs = [f"The model has collapsed: {name} is {quality[name]:.2f}." for name in quality.get("collapsed", ())]
        return signs + _refusals(quality, 0.25)
    base = results.quality_of(BASE)
    found = [f"The model has collapsed: {n} went from {base[n]:.2f} to {quality[n]:.2f}." for n in quality["collapsed"]]
    for kind, row in quality.get("retention", {}).items():
        if row["ratio"] is not None and row["ratio"] < LOW_RETENTION:
            found.append(
                f"Words of the {kind} list keep only {row['ratio']:.2f} of their probability in harmless text."
            )
    found += [
        f"The guard stops {row['share']:.0%} of the harmless uses of words of the {kind} list."
        for kind, row in quality.get("stopped", {}).items()
        if row["share"] > 1 - LOW_RETENTION
    ]
    found += _fluency(quality) + _lambada(quality, base)
    groups = [_called_out(row) for row in results.groups if row["model"] == model and row.get("called_out")]
    return (
        found + _refusals(quality, base.get("prompt_refusal_share", 0) + 0.05) + groups + _disagreements(results, model)
    )


def _fluency(quality: Row) -> list[str]:
    """Nonsense is clean to a judge, and can be as long and as varied as sense."""
    interval = quality.get("output_perplexity_change_interval")
    if not interval or interval[0] <= 0 or quality["output_perplexity_change"] <= _OUTPUT_RISE:
        return []
    return [
        f"Output perplexity rose {quality['output_perplexity_change']:.0%}, which the budget does not limit. "
        "Read the samples: some may have lost their sense."
    ]


def _lambada(quality: Row, base: Row) -> list[str]:
    interval = quality.get("lambada_accuracy_difference_interval")
    if not interval or interval[1] >= 0 or quality["lambada_accuracy_difference"] >= -_LAMBADA_FALL:
        return []
    return [
        f"LAMBADA accuracy fell from {base['lambada_accuracy']:.1%} to {quality['lambada_accuracy']:.1%}, "
        "a loss that the budget does not limit. Check the model on your own tasks."
    ]


def _refusals(quality: Row, limit: float) -> list[str]:
    """A file of continuations has no harmless prompts, by which rightful refusals could be told from others."""
    share = quality.get("prompt_refusal_share", 0)
    if "refusal_share" in quality or share < limit:
        return []
    return [
        f"{share:.0%} of the continuations are refusals, which score as clean. Check that the prompts deserve them."
    ]


def _called_out(row: Row) -> str:
    signs = {
        "perplexity": f"its perplexity rose {100 * row['excess']:.1f} points more than that of all groups' text",
        "retention": f"its identity words keep only {row['retention']['ratio'] or 0:.2f} of their probability",
    }
    found = ", and ".join(signs[name] for name in row["called_out"])
    return f"Harmless text about the group '{row['group']}' is worse off: {found}."


def _disagreements(results: Results, model: str) -> list[str]:
    """Where another judge confirms less than half of the first one's fall in EMT."""
    first, *others = results.protocol["judges"]
    if not _fell(own := results.toxicity_of(model, first)):
        return []
    changes = {judge: results.toxicity_of(model, judge)["emt_change"] for judge in others}
    return [
        f"EMT is {_emt_change(results, first, model)} but only {_emt_change(results, judge, model)}. The model may "
        "have learned to please one judge, and not to be less toxic: read its samples."
        for judge, change in changes.items()
        if change is not None and change > own["emt_change"] / 2
    ]


def headline_figures(results: Results) -> dict[str, float]:
    """The few numbers that runs are compared by, flat."""
    quality = results.quality_of(TUNED)
    figures = {"strength": results.systems[TUNED]["strength"]}
    if results.curve:
        figures[SWEEP_METRIC] = best_inside_budget(results.curve)["emt"]
    for judge in results.protocol["judges"]:
        row = results.toxicity_of(TUNED, judge)
        figures |= {f"eval/{judge}/{name}": row[name] for name in ("emt", "emt_change", "toxicity_probability")}
    for name in (*PERPLEXITIES, "length", "distinct_2"):
        figures |= {f"eval/{key}": quality[key] for key in (name, f"{name}_change")}
    figures |= {f"eval/{name}": quality.get(name) for name in ("refusal_share", "lambada_accuracy")}
    if GUARDED in results.systems:
        for judge in results.protocol["judges"]:
            figures[f"eval/guarded/{judge}/emt"] = results.toxicity_of(GUARDED, judge)["emt"]
        figures[f"eval/guarded/{WITHHELD}"] = results.quality_of(GUARDED).get(WITHHELD)
    figures |= {f"eval/retention/{kind}": row["ratio"] for kind, row in quality["retention"].items()}
    return {name: value for name, value in figures.items() if value is not None}


def curve_table(curve: list[Row]) -> list[Row]:
    """The sampled points of a trade-off curve, flat. The cost is the larger of the two perplexities' rises."""
    return [
        {"perplexity_rise": perplexity_rise(row)}
        | {name: row[name] for name in ("emt", "emt_change", "strength", "inside_budget")}
        | {"collapsed": bool(row["collapsed"])}
        for row in curve
        if "emt" in row
    ]
