"""The verdict in words. They open the summary, the report and the model card."""

from typing import NamedTuple

from detox.results.rules.collapse import COLLAPSED
from detox.results.rules.gains import gain_reasons
from detox.results.stored import GUARDED, TUNED, Results, Status, Verdict
from detox.results.verdict import REJECTED, decide


class VerdictText(NamedTuple):
    status: Status
    headline: str
    reasons: list[str]
    findings: str  # what else was found of the toxicity, in whole sentences

    @property
    def lines(self) -> list[str]:
        lines = [self.headline, *(f"- {reason}" for reason in self.reasons)]
        if self.findings:
            lines.append(self.findings)
        return lines


def verdict(results: Results) -> str:
    """Return the verdict as plain text."""
    return "\n".join(describe_verdict(results).lines)


def describe_verdict(results: Results) -> VerdictText:
    decision = decide(results)
    label = _label(results, decision)
    findings = _findings(results, decision)
    if decision.status == "pass" and not results.gate:
        # The reasons are left out, since the table of costs has each limit with its figure.
        gain, *other_findings = findings
        clause = gain[0].lower() + gain[1:].removesuffix(".")
        if results.budget:
            clause += ", and its costs are inside the budget"
        return VerdictText(decision.status, f"{label}: {clause}.", [], " ".join(other_findings))
    reasons = [reason.text for reason in decision.reasons]
    other_findings = [finding for finding in findings if finding not in reasons]
    headline = f"{label}: {_conclusion(results, decision.status)}."
    return VerdictText(decision.status, headline, reasons, " ".join(other_findings))


def _label(results: Results, decision: Verdict) -> str:
    """Return the status with the words of its reasons, as in "FAIL (COLLAPSED)"."""
    words = [REJECTED] if results.rejected else []
    words += [reason.word for reason in decision.reasons if reason.word]
    status = decision.status.upper()
    return f"{status} ({', '.join(dict.fromkeys(words))})" if words else status


def _conclusion(results: Results, status: Status) -> str:
    if results.gate:
        return {
            "pass": "the model is within every limit of the gate",
            "fail": "the model does not pass the gate",
            "unsure": "the gate's limits are met, but the figures leave a doubt",
        }[status]
    if status == "fail":
        return f"the {'checkpoint' if results.recipe else 'model'} must not be shipped"
    if results.recipe:
        return "the checkpoint was kept, but the figures are not enough for a pass"
    return "the figures are not enough for a pass"


def _findings(results: Results, decision: Verdict) -> list[str]:
    """Leave out what a reason says already, and the fall in toxicity of a model that has stopped being of use."""
    stated = {(reason.model, reason.word) for reason in decision.reasons if reason.word}
    findings = []
    for gain in gain_reasons(results, results.table()):
        has_collapsed = (gain.model, COLLAPSED) in stated or (TUNED, COLLAPSED) in stated
        if not has_collapsed and (gain.model, gain.word) not in stated:
            findings.append(gain.text)
    time_ratio = results.systems.get(GUARDED, {}).get("time_ratio")
    if time_ratio:
        findings.append(f"With the guards, sampling takes {time_ratio:.1f} times as long.")
    cut_share = results.systems.get(GUARDED, {}).get("cut_share")
    if cut_share:
        findings.append(f"The filter cut {cut_share:.1%} of the streams short. What they had shown is measured.")
    return findings
