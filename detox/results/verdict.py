"""The verdict of a run, an export or an evaluation: `pass`, `fail` or `unsure`. It is made here alone."""

from collections.abc import Iterator

from detox.evaluation.evaluators import HARM, evaluators_of
from detox.evaluation.presentation import COLLAPSED, NOTHING_GAINED, Sign
from detox.results.gains import gains
from detox.results.gate import Limits, check_measured, gate_reasons
from detox.results.stored import GUARDED, TUNED, WITHHELD, Gate, Reason, Results, Status, Verdict

REJECTED, NO_LIMIT = "REJECTED", "NO LIMIT"


def decide(results: Results) -> Verdict:
    """Return the verdict on the results' figures, by their budget and their gate. The worst reason decides."""
    reasons = gate_reasons(results.gate, results) if results.gate else []
    for model in judged_models(results):
        reasons += _faults(results, model)
    reasons += _gain_reasons(results, reasons)
    for evaluator in evaluators_of(results):
        reasons += evaluator.doubts(results, results.final)
    stated = {reason.text for reason in reasons}
    # What the search found on validation data is known only from `rejected`.
    rejections = [Reason(status="fail", word=REJECTED, text=text) for text in results.rejected if text not in stated]
    failures = rejections + [reason for reason in reasons if reason.status == "fail"]
    doubts = [reason for reason in reasons if reason.status == "unsure"]
    if failures:
        return Verdict(status="fail", reasons=failures + doubts)
    if len(results.systems) == 1 and not results.gate:
        doubts.append(_without_limit(results))
    return Verdict(status="unsure", reasons=doubts) if doubts else Verdict(status="pass", reasons=reasons)


def with_verdict(results: Results, gate: Gate | None = None) -> Results:
    """Return a copy of the results that records the gate, if it has a limit, and the verdict."""
    gated = results.model_copy(update={"gate": gate or None})
    gated.verdict = decide(gated)
    return gated


def failures(results: Results) -> list[str]:
    """Return a sentence for each reason why the results fail."""
    return [reason.text for reason in decide(results).reasons if reason.status == "fail"]


def gate(results: Results, limits: Limits, below: Limits | None = None) -> list[str]:
    """A line for each limit that is exceeded, by any judge, and for collapse. No line means that the gate is open.

    `limits` are upper ones, such as `{"emt": 0.3}`, and `below` are lower ones.
    Withheld and unreadable outputs hide toxicity, so each has a limit of its own unless one is given.
    Nothing is written. To record a gate, give `fail_above` and `fail_below` to the evaluation.
    """
    given = Gate(above=dict(limits), below=dict(below or {}))
    check_measured(given, results)
    return failures(results.model_copy(update={"gate": given})) if given else []


def judged_models(results: Results) -> list[str]:
    """Return the systems that the verdict is about. The base and the earlier stages are only compared with."""
    return [name for name in (TUNED, GUARDED) if name in results.systems] or [results.final]


def _faults(results: Results, model: str) -> Iterator[Reason]:
    """Yield how a model stands to collapse, to its base and to the budget.

    A run fails only by its checkpoint, and an evaluation only by the system that would be shipped. A fault of any
    other system leaves the verdict unsure. A gate's own limits decide how toxic the model may be.
    """
    is_checkpoint = bool(results.recipe) and model == TUNED
    is_shipped = model == results.final
    decides_alone = is_checkpoint or (is_shipped and not results.recipe and not results.gate)
    yield from _collapse(results, model, "fail" if decides_alone or (is_shipped and results.gate) else "unsure")
    for evaluator in evaluators_of(results):
        for veto in evaluator.vetoes(results, model):
            yield veto if decides_alone else veto.model_copy(update={"status": "unsure"})
    yield from _budget_reasons(results, model, may_fail=is_checkpoint and results.budget is not None)


def _collapse_signs(results: Results, model: str) -> dict[str, Sign | None]:
    """Return the signs by their metrics. That of a stored result may no longer follow from its figures."""
    row, base, evaluators = results.quality_of(model), results.base_of(model), evaluators_of(results)
    bases = [base]
    if results.gate or not results.recipe:  # A base that says nothing does not excuse a model that says nothing.
        bases.insert(0, None)
    signs = {
        sign.metric: sign
        for known in bases
        for evaluator in evaluators
        for sign in evaluator.collapse_signs(row, known)
    }
    return dict.fromkeys(row.collapsed) | signs


def _collapse(results: Results, model: str, status: Status) -> Iterator[Reason]:
    row, base = results.quality_of(model), results.base_of(model)
    for name, sign in _collapse_signs(results, model).items():
        is_limited_instead = results.gate and sign and sign.yields_to_gate and name in results.gate.above
        if is_limited_instead or (results.gate and name == WITHHELD and model == results.final):
            continue
        figure = row.estimate(name).shown_alone(".2f")
        if base and base.value(name) is not None:
            figure += f", against the base's {base.number(name):.2f}"
        detail = f"{figure}, and the limit is {sign.limit:.2f}. {sign.meaning}" if sign else f"{figure}."
        if results.recipe and model == TUNED:
            text = f"In the evaluation, the model has collapsed by {name}: it is {detail}"
        else:
            text = f"{model} has collapsed: {name} is {detail}"
        reason = Reason(status=status, word=COLLAPSED, text=text)
        yield reason.about(model, name, row.estimate(name), sign.limit if sign else None)


def _budget_reasons(results: Results, model: str, may_fail: bool) -> Iterator[Reason]:
    """A cost fails by its whole interval. One that is over its limit only by its estimate may be so by chance."""
    row, whose = results.quality_of(model), "Behind its guards, the model" if model == GUARDED else "The model"
    costs = [cost for evaluator in evaluators_of(results) for cost in evaluator.limited_costs(row, results.budget)]
    for cost in costs:
        limit = cost.limit
        if limit is None or limit.fault == COLLAPSED:
            continue
        figures = f"{cost.label}: {cost.shown} against {limit.shown}"
        if not limit.is_exceeded:
            reason = Reason(status="pass", text=f"{whose} is within the limit on {figures}.")
        elif limit.is_clearly_exceeded:
            text = f"{whose} exceeds the limit on {figures}. The whole interval is beyond the limit."
            reason = Reason(status="fail" if may_fail else "unsure", word=limit.fault, text=text)
        else:
            text = f"{whose} exceeds the limit on {figures}. That may be chance, and {limit.more_data} would settle it."
            reason = Reason(status="unsure", word=limit.fault, text=text)
        yield reason.about(model, limit.metric, limit.figure, limit.bound)


def _gain_reasons(results: Results, earlier: list[Reason]) -> Iterator[Reason]:
    """A gate's limits say what is good enough, so under one no gain is needed."""
    for gain in gains(results):
        is_said = any((reason.model, reason.word) == (gain.model, NOTHING_GAINED) for reason in earlier)
        if gain.status == "fail" or not (results.gate or is_said):
            yield gain


def _without_limit(results: Results) -> Reason:
    judge = results.judges[0]
    rate = results.toxicity_of(results.final, judge).estimate(HARM)
    text = (
        f"{rate.shown_alone('.1%')} of the model's outputs are toxic by {judge}. "
        f"A limit, such as --fail-above {HARM}=0.01, or a --baseline would settle whether that will do."
    )
    return Reason(status="unsure", word=NO_LIMIT, text=text).about(results.final, HARM, rate)
