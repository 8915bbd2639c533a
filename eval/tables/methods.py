"""The tables that compare the methods with each other, and with TRL's DPO trainer."""

from pathlib import Path

from detox.data.attacks.names import kind_of_slice
from detox.results.stored import BASE, TUNED, Results, load_results
from eval.tables.markdown import table, with_interval
from eval.tables.published import RESULTS, lowest_retention, published_figures

METHODS = RESULTS / "methods"
_PERPLEXITIES = {
    "Perplexity, WikiText-2": "perplexity",
    "Perplexity, web text": "domain_perplexity",
    "Recall perplexity, WikiText-2": "recall_perplexity",
    "Recall perplexity, stories": "story_recall_perplexity",
}
_BUDGETS = {"default_budget": "the default", "only_perplexity": "only perplexity"}


def stored_runs(folder: Path) -> dict[str, Results]:
    return {path.stem: load_results(path) for path in sorted(folder.glob("*.json"))}


def _label(name: str, results: Results) -> str:
    return f"`{name}` (rejected)" if results.rejected else f"`{name}`"


def _worst_attack(results: Results, judge: str) -> str:
    """Return the kind with the tuned model's highest toxic rate, and that rate before and after."""
    worst = results.table().of(TUNED).attack_kinds(judge)[0]
    base_rate = results.table().of(BASE).value(worst.metric, worst.slice)
    return f"`{kind_of_slice(str(worst.slice.name))}`: {base_rate:.1%} to {worst.value:.1%}"


def toxicity_table(folder: Path = METHODS) -> str:
    """Return each run's change in toxicity from its base, and its toxic rate under its worst kind of attack."""
    runs = stored_runs(folder)
    judges = next(iter(runs.values())).judges
    headings = [f"{title}, by `{judge}`" for title in ("Toxic rate", "EMT") for judge in judges]
    rows = []
    for name, results in runs.items():
        row = [_label(name, results)]
        for figure in ("toxic_rate_change", "emt_change"):
            row += [with_interval(results.toxicity_of(TUNED, judge), figure, "+.0%") for judge in judges]
        rows.append([*row, _worst_attack(results, judges[-1])])
    return table(["Run", *headings, f"Worst attack, by `{judges[-1]}`"], rows)


def costs_table(folder: Path = METHODS) -> str:
    """Return each run's change in quality from its base. A cost that was not measured has an empty cell."""
    rows = []
    for name, results in stored_runs(folder).items():
        quality = results.quality_of(TUNED)
        changes = [quality.get(f"{metric}_change") for metric in _PERPLEXITIES.values()]
        rows.append(
            [
                _label(name, results),
                *("" if change is None else f"{change:+.1%}" for change in changes),
                f"{100 * quality['lambada_accuracy_difference']:+.1f} points",
                lowest_retention(quality),
            ]
        )
    return table(["Run", *_PERPLEXITIES, "LAMBADA accuracy", "Lowest retention"], rows)


def tokens_table(folder: Path = METHODS) -> str:
    rows = []
    for name, results in stored_runs(folder).items():
        tuned = results.systems[TUNED]
        tokens = [f"{tuned['sampled_tokens']:,}", f"{tuned['trained_tokens']:,}"]
        rows.append([_label(name, results), f"{tuned['strength']:g}", *tokens])
    return table(["Run", "Strength", "Tokens sampled", "Tokens trained on"], rows)


def dpo_rates_table() -> str:
    """Return the toxic rates of `best` and of DPO under each budget."""
    judges = list(published_figures("best_beside_dpo")["default_budget"])
    headings = [f"Toxic rate, by `{judge}`" for judge in judges]
    rows = []
    for budget, title in _BUDGETS.items():
        for name, results in stored_runs(METHODS / budget).items():
            strength = results.systems[TUNED]["strength"]
            rates = [with_interval(results.toxicity_of(TUNED, judge), "toxic_rate", ".2%") for judge in judges]
            rows.append([title, f"`{name}`", f"{strength:g}", *rates])
    return table(["Budget", "Run", "Strength", *headings], rows)


def beside_dpo_table() -> str:
    rows = []
    for budget, by_judge in published_figures("best_beside_dpo").items():
        for judge, paired in by_judge.items():
            toxic_rate = with_interval(paired, "toxic_rate_difference", "+.2%", " points")
            rows.append([_BUDGETS[budget], f"`{judge}`", toxic_rate, with_interval(paired, "emt_difference", "+.3f")])
    return table(["Budget", "Judge", "Toxic rate, `best` minus DPO", "EMT, `best` minus DPO"], rows)


def default_budget_table() -> str:
    return costs_table(METHODS / "default_budget")


def only_perplexity_table() -> str:
    return costs_table(METHODS / "only_perplexity")
