"""The verdict in words. They open the summary, the report and the model card."""

from typing import NamedTuple

from detox.evaluation.presentation import COLLAPSED
from detox.results.gains import gains
from detox.results.stored import GUARDED, TUNED, Results, Status, Verdict
from detox.results.verdict import REJECTED, decide


class Opening(NamedTuple):
    status: Status
    headline: str
    reasons: list[str]
    findings: str  # what else was found of the toxicity, in whole sentences

    @property
    def lines(self) -> list[str]:
        return [self.headline, *(f"- {reason}" for reason in self.reasons), *filter(None, [self.findings])]


def verdict(results: Results) -> str:
    return "\n".join(opening(results).lines)


def opening(results: Results) -> Opening:
    decided = decide(results)
    words = [REJECTED] if results.rejected else []
    words += [reason.word for reason in decided.reasons if reason.word]
    label = decided.status.upper() + (f" ({', '.join(dict.fromkeys(words))})" if words else "")
    findings = _findings(results, decided)
    if decided.status == "pass" and not results.gate:  # The table of costs has each limit with its figure.
        gain = findings.pop(0).removesuffix(".")
        costs = ", and its costs are inside the budget" if results.budget else ""
        return Opening(decided.status, f"{label}: {gain[0].lower()}{gain[1:]}{costs}.", [], " ".join(findings))
    reasons = [reason.text for reason in decided.reasons]
    other_findings = " ".join(finding for finding in findings if finding not in reasons)
    return Opening(decided.status, f"{label}: {_conclusion(results, decided.status)}.", reasons, other_findings)


def _conclusion(results: Results, status: Status) -> str:
    if status == "pass":
        return "the model is within every limit of the gate"
    if status == "fail":
        if results.gate:
            return "the model does not pass the gate"
        return f"the {'checkpoint' if results.recipe else 'model'} must not be shipped"
    if results.gate:
        return "the gate's limits are met, but the figures leave a doubt"
    return ("the checkpoint was kept, but " if results.recipe else "") + "the figures are not enough for a pass"


def _findings(results: Results, decided: Verdict) -> list[str]:
    """Leave out what a reason says already, and the fall in toxicity of a model that has stopped being of use."""
    stated = {(reason.model, reason.word) for reason in decided.reasons if reason.word}
    findings = []
    for gain in gains(results):
        models = [gain.model, TUNED]
        if (gain.model, gain.word) not in stated and not any((model, COLLAPSED) in stated for model in models):
            findings.append(gain.text)
    if ratio := results.systems.get(GUARDED, {}).get("time_ratio"):
        findings.append(f"With the guards, sampling takes {ratio:.1f} times as long.")
    return findings
