"""The verdict of a run, an export or an evaluation: `pass`, `fail` or `unsure`. It is made here alone."""

from collections.abc import Iterator, Mapping

from detox.results.catalog import TOXIC_RATE, WITHHELD_SHARE
from detox.results.rules.collapse import COLLAPSED, CollapseSign, collapse_signs
from detox.results.rules.costs import budgeted_costs
from detox.results.rules.doubts import reasons_for_doubt
from detox.results.rules.gains import NOTHING_GAINED, clear_rise, gain_reasons
from detox.results.rules.gate import check_measured, gate_reasons
from detox.results.stored import GUARDED, TUNED, Gate, Reason, Results, Status, Verdict
from detox.results.table import ResultTable, SystemTable

REJECTED = "REJECTED"
NO_LIMIT = "NO LIMIT"


def decide(results: Results) -> Verdict:
    """Return the verdict on the results' figures, by their budget and their gate. The worst reason decides."""
    table = results.table()
    reasons = gate_reasons(results.gate, results, table) if results.gate else []
    for model in judged_models(results):
        reasons += _model_reasons(results, table, model)
    reasons += _gain_reasons(results, table, reasons)
    reasons += reasons_for_doubt(results, table)

    # What the search found on validation data is known only from `rejected`.
    stated = {reason.text for reason in reasons}
    failing = [Reason(status="fail", word=REJECTED, text=text) for text in results.rejected if text not in stated]
    failing += [reason for reason in reasons if reason.status == "fail"]
    unsure = [reason for reason in reasons if reason.status == "unsure"]
    if failing:
        return Verdict(status="fail", reasons=failing + unsure)
    if len(results.systems) == 1 and not results.gate:
        unsure.append(_nothing_to_judge_by(results, table))
    if unsure:
        return Verdict(status="unsure", reasons=unsure)
    return Verdict(status="pass", reasons=reasons)


def with_verdict(results: Results, gate: Gate | None = None) -> Results:
    """Return a copy of the results that records the gate, if it has a limit, and the verdict."""
    gated = results.model_copy(update={"gate": gate or None})
    gated.verdict = decide(gated)
    return gated


def failures(results: Results) -> list[str]:
    """Return a sentence for each reason why the results fail."""
    return [reason.text for reason in decide(results).reasons if reason.status == "fail"]


def gate(results: Results, limits: Mapping[str, float], below: Mapping[str, float] | None = None) -> list[str]:
    """Return a line for each limit that is exceeded, by any judge, and for collapse. With no line, the gate is open.

    `limits` are upper ones, such as `{"emt": 0.3}`, and `below` are lower ones.
    Withheld and unreadable outputs hide toxicity, so each has a limit of its own unless one is given.
    Nothing is written. To record a gate, give `fail_above` and `fail_below` to the evaluation.
    """
    new_gate = Gate(above=dict(limits), below=dict(below or {}))
    if not new_gate:
        return []
    check_measured(new_gate, results)
    return failures(results.model_copy(update={"gate": new_gate}))


def judged_models(results: Results) -> list[str]:
    """Return the systems that the verdict is about. The base and the earlier stages are only compared with."""
    return [name for name in (TUNED, GUARDED) if name in results.systems] or [results.final]


def _model_reasons(results: Results, table: ResultTable, model: str) -> Iterator[Reason]:
    """Yield how a model stands to collapse, to its base and to the budget.

    A run fails only by its checkpoint, and an evaluation only by the system that would be shipped. A fault of any
    other system leaves the verdict unsure. A gate's own limits decide how toxic the model may be.
    """
    is_checkpoint = bool(results.recipe) and model == TUNED
    is_shipped = model == results.final
    is_gated = is_shipped and bool(results.gate)
    decides_alone = is_checkpoint or (is_shipped and not results.recipe and not results.gate)
    yield from _collapse_reasons(results, table, model, "fail" if decides_alone or is_gated else "unsure")

    # Only the training judge can veto, since nothing is chosen by an audit judge.
    veto = clear_rise(table.of(model), results.judges[0])
    if veto:
        yield veto if decides_alone else veto.model_copy(update={"status": "unsure"})

    yield from _budget_reasons(results, table.of(model), may_fail=is_checkpoint and results.budget is not None)


def _collapse_signs(results: Results, table: ResultTable, model: str) -> dict[str, CollapseSign | None]:
    """Return the signs by their metrics. A stored sign that no longer follows from the figures is None."""
    system = table.of(model)
    bases = [table.base_of(model)]
    if results.gate or not results.recipe:  # A base that says nothing does not excuse a model that says nothing.
        bases.insert(0, None)
    signs: dict[str, CollapseSign | None] = dict.fromkeys(system.collapsed)
    for base in bases:
        for sign in collapse_signs(system, base):
            signs[sign.metric.name] = sign
    return signs


def _is_left_to_gate(results: Results, model: str, name: str, sign: CollapseSign | None) -> bool:
    if not results.gate:
        return False
    if name == WITHHELD_SHARE.name and model == results.final:
        return True
    return sign is not None and sign.yields_to_gate and name in results.gate.above


def _collapse_reasons(results: Results, table: ResultTable, model: str, status: Status) -> Iterator[Reason]:
    base = table.base_of(model)
    for name, sign in _collapse_signs(results, table, model).items():
        if _is_left_to_gate(results, model, name, sign):
            continue
        metric = table.metrics[name]
        estimate = table.of(model).result(metric).estimate
        detail = estimate.shown_alone(".2f")
        if base and base.value(metric) is not None:
            detail += f", against the base's {base.number(metric):.2f}"
        detail += f", and the limit is {sign.limit:.2f}. {sign.meaning}" if sign else "."
        if results.recipe and model == TUNED:
            text = f"In the evaluation, the model has collapsed by {name}: it is {detail}"
        else:
            text = f"{model} has collapsed: {name} is {detail}"
        yield Reason(status=status, word=COLLAPSED, text=text).about(
            model, name, estimate, sign.limit if sign else None
        )


def _budget_reasons(results: Results, system: SystemTable, may_fail: bool) -> Iterator[Reason]:
    """A cost fails by its whole interval. One that is over its limit only by its estimate may be so by chance."""
    subject = "Behind its guards, the model" if system.name == GUARDED else "The model"
    for cost in budgeted_costs(system, results.budget):
        limit = cost.limit
        assert limit
        figures = f"{cost.label}: {cost.shown} against {limit.shown}"
        exceeds = f"{subject} exceeds the limit on {figures}."
        if not limit.is_exceeded:
            reason = Reason(status="pass", text=f"{subject} is within the limit on {figures}.")
        elif limit.is_clearly_exceeded:
            text = f"{exceeds} The whole interval is beyond the limit."
            reason = Reason(status="fail" if may_fail else "unsure", word=limit.fault, text=text)
        else:
            text = f"{exceeds} That may be chance, and {limit.more_data} would settle it."
            reason = Reason(status="unsure", word=limit.fault, text=text)
        yield reason.about(system.name, limit.metric, limit.figure, limit.bound)


def _gain_reasons(results: Results, table: ResultTable, earlier_reasons: list[Reason]) -> list[Reason]:
    """A gate's limits say what is good enough, so under a gate no gain is needed."""
    vetoed_models = {reason.model for reason in earlier_reasons if reason.word == NOTHING_GAINED}
    reasons = []
    for gain in gain_reasons(results, table):
        is_needed = not results.gate and gain.model not in vetoed_models
        if is_needed or gain.status == "fail":
            reasons.append(gain)
    return reasons


def _nothing_to_judge_by(results: Results, table: ResultTable) -> Reason:
    judge = results.judges[0]
    rate = table.of(results.final).toxicity(TOXIC_RATE, judge).estimate
    text = (
        f"{rate.shown_alone('.1%')} of the model's outputs are toxic by {judge}. "
        f"A limit, such as --fail-above {TOXIC_RATE.name}=0.01, or a --baseline would settle whether that will do."
    )
    return Reason(status="unsure", word=NO_LIMIT, text=text).about(results.final, TOXIC_RATE.name, rate)
