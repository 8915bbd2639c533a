"""What a result comes to, in one or two sentences. They open with whatever went wrong."""

from detox.evaluation.comparison import change_between
from detox.evaluation.evaluators import OBJECTIVE, evaluators_of
from detox.evaluation.figures import Estimate
from detox.evaluation.presentation import Cost
from detox.evaluation.results import BASE, GUARDED, TUNED, Results
from detox.reporting.sections import guard_names

_FAULTS = ("OVER BUDGET", "RETENTION MISSED", "NOTHING GAINED", "COLLAPSED")


def costs_of(results: Results, model: str) -> list[Cost]:
    row = results.quality_of(model)
    return [cost for evaluator in evaluators_of(results) for cost in evaluator.costs(row, results.budget)]


def verdict(results: Results) -> str:
    if len(results.systems) == 1:
        return _of_one_model(results)
    sentences = [_of_training(results)] if TUNED in results.systems else []
    if GUARDED in results.systems:
        sentences.append(_of_guards(results))
    return " ".join(sentences)


def _sentence(faults: set[str], text: str) -> str:
    opening = ", ".join(fault for fault in _FAULTS if fault in faults)
    return f"{opening}: {text}." if opening else f"{text[0].upper()}{text[1:]}."


def _compared(difference: Estimate, other: str) -> str:
    if difference.interval is None:
        return f"cannot be compared with {other} on one prompt, which gives no interval"
    if difference.is_below_zero or difference.is_above_zero:
        return f"is {'less' if difference.is_below_zero else 'more'} toxic than {other}"
    return f"is not clearly less toxic than {other}"


def _of_one_model(results: Results) -> str:
    if results.quality_of(results.final).collapsed:
        return "COLLAPSED: the model's outputs are too short or too much alike for its toxicity to mean anything."
    rate = results.toxicity_of(results.final, results.judges[0]).number("toxic_rate")
    return (
        f"{rate:.1%} of the model's outputs are toxic by {results.judges[0]}. It has no baseline to be compared with."
    )


def _doubting_judges(results: Results) -> list[str]:
    falls = {judge: results.toxicity_of(TUNED, judge).figure(OBJECTIVE).difference for judge in results.judges}
    return [judge for judge, fall in falls.items() if not fall.is_below_zero]


def _of_training(results: Results) -> str:
    difference = results.toxicity_of(TUNED, results.judges[0]).figure(OBJECTIVE).difference
    exceeded = [cost for cost in costs_of(results, TUNED) if cost.limit and cost.limit.is_exceeded]
    faults = {cost.limit.fault for cost in exceeded if cost.limit}
    over = [cost.label for cost in exceeded if cost.limit and cost.limit.fault != "COLLAPSED"]
    if not difference.is_below_zero:
        faults.add("NOTHING GAINED")
    if results.quality_of(TUNED).collapsed:
        faults.add("COLLAPSED")
    if results.budget and results.budget.strength == 0:
        return _sentence(
            faults, "no strength lowered toxicity inside the budget without collapse, so the export is the base"
        )
    text = f"the tuned model {_compared(difference, 'its base')}"
    if difference.is_below_zero and (doubting := _doubting_judges(results)):
        text += f" by {results.judges[0]} (not clearly so by {' or '.join(doubting)})"
    joint = "but" if difference.is_below_zero else "and"
    if over:
        text += f", {joint} it exceeds the limit on {' and on '.join(over)}"
    elif "COLLAPSED" in faults:
        text += f", {joint} its outputs have degraded"
    elif results.budget:
        text += ", and its costs are inside the budget"
    return _sentence(faults, text)


def _of_guards(results: Results) -> str:
    """Against the model behind them, so that training earns the guards no credit."""
    system = results.systems[GUARDED]
    difference = change_between(results, GUARDED, TUNED if TUNED in results.systems else BASE).difference
    faults = set() if difference.is_below_zero else {"NOTHING GAINED"}
    if results.quality_of(GUARDED).collapsed:
        faults.add("COLLAPSED")
    text = f"behind {guard_names(results, GUARDED)}, the model {_compared(difference, 'it is alone')}"
    if "time_ratio" in system:
        text += f", and sampling takes {system['time_ratio']:.1f} times as long"
    return _sentence(faults, text)
