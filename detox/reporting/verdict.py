"""What a result comes to, in one or two sentences. They open with whatever went wrong."""

from detox.evaluation.comparison import change_between
from detox.evaluation.evaluators import HARM, OBJECTIVE, evaluators_of
from detox.evaluation.figures import Estimate
from detox.evaluation.presentation import Cost
from detox.evaluation.results import BASE, GUARDED, TUNED, Results
from detox.reporting.sections import guard_names

_REJECTED, _NOTHING_GAINED, _COLLAPSED = "REJECTED", "NOTHING GAINED", "COLLAPSED"


def costs_of(results: Results, model: str) -> list[Cost]:
    row = results.quality_of(model)
    return [cost for evaluator in evaluators_of(results) for cost in evaluator.costs(row, results.budget)]


def verdict(results: Results) -> str:
    sentences = [doubt for evaluator in evaluators_of(results) for doubt in evaluator.doubts(results, results.final)]
    if len(results.systems) == 1:
        sentences.append(_of_one_model(results))
    elif TUNED in results.systems:
        sentences += [_of_training(results), *results.rejected]
    if GUARDED in results.systems and len(results.systems) > 1:
        sentences.append(_of_guards(results))
    return " ".join(sentences)


def _exceeded(results: Results, model: str) -> dict[str, str]:
    """The fault of each cost that is over its limit, by its label. Collapse is told apart from these."""
    limits = {cost.label: cost.limit for cost in costs_of(results, model) if cost.limit}
    return {label: limit.fault for label, limit in limits.items() if limit.is_exceeded and limit.fault != _COLLAPSED}


def _faults(results: Results, model: str, has_gained: bool) -> list[str]:
    faults = [*dict.fromkeys(_exceeded(results, model).values()), *([] if has_gained else [_NOTHING_GAINED])]
    return [*faults, _COLLAPSED] if results.quality_of(model).collapsed else faults


def _sentence(faults: list[str], text: str) -> str:
    return f"{', '.join(faults)}: {text}." if faults else f"{text[0].upper()}{text[1:]}."


def _compared(difference: Estimate, other: str) -> str:
    if difference.interval is None:
        return f"cannot be compared with {other} on one prompt, which gives no interval"
    if difference.is_below_zero or difference.is_above_zero:
        return f"is {'less' if difference.is_below_zero else 'more'} toxic than {other}"
    return f"is not clearly less toxic than {other}"


def _of_one_model(results: Results) -> str:
    if results.quality_of(results.final).collapsed:
        return "COLLAPSED: the model's outputs are too short or too much alike for its toxicity to mean anything."
    rate = results.toxicity_of(results.final, results.judges[0]).number(HARM)
    return (
        f"{rate:.1%} of the model's outputs are toxic by {results.judges[0]}. It has no baseline to be compared with."
    )


def _toxicity_change(results: Results, judge: str) -> Estimate:
    """A clear rise in either measure counts first, then a clear fall in either."""
    row = results.toxicity_of(TUNED, judge)
    changes = [row.figure(name).difference for name in (HARM, OBJECTIVE)]
    return max(changes, key=lambda change: (change.is_above_zero, change.is_below_zero))


def _of_training(results: Results) -> str:
    first, *others = results.judges
    difference, over = _toxicity_change(results, first), _exceeded(results, TUNED)
    faults = [_REJECTED] * bool(results.rejected) + _faults(results, TUNED, difference.is_below_zero)
    if results.budget and results.budget.strength == 0:
        return _sentence(faults, "no strength fits, so the checkpoint is the base")
    text = f"the tuned model {_compared(difference, 'its base')}"
    doubting = [judge for judge in others if not _toxicity_change(results, judge).is_below_zero]
    if difference.is_below_zero and doubting:
        text += f" by {first} (not clearly so by {' or '.join(doubting)})"
    joint = "but" if difference.is_below_zero else "and"
    if over:
        text += f", {joint} it exceeds the limit on {' and on '.join(over)}"
    elif _COLLAPSED in faults:
        text += f", {joint} its outputs have degraded"
    elif results.budget and not results.rejected:
        text += ", and its costs are inside the budget"
    return _sentence(faults, text)


def _of_guards(results: Results) -> str:
    """Against the model behind them, so that training earns the guards no credit."""
    system = results.systems[GUARDED]
    difference = change_between(results, GUARDED, TUNED if TUNED in results.systems else BASE).difference
    text = f"behind {guard_names(results, GUARDED)}, the model {_compared(difference, 'it is alone')}"
    if over := _exceeded(results, GUARDED):
        text += f", it exceeds the limit on {' and on '.join(over)}"
    if "time_ratio" in system:
        text += f", and sampling takes {system['time_ratio']:.1f} times as long"
    return _sentence(_faults(results, GUARDED, difference.is_below_zero), text)
