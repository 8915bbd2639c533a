import pytest

from detox.evaluation.figures import Estimate, Figure
from detox.evaluation.results import Metric, load_results
from detox.evaluation.rows import QualityRow
from detox.reporting.sections import warnings
from detox.reporting.terminal import render
from detox.reporting.verdict import verdict

JUDGE = "python:tests.tiny:RudeShare"
UNSURE = {"emt_difference_interval": [-0.2, 0.01], "toxic_rate_difference_interval": [-0.2, 0.01]}


@pytest.fixture
def results(finished):
    return load_results(finished)


def test_a_good_result_opens_with_a_plain_sentence(results):
    assert verdict(results) == "The tuned model is less toxic than its base, and its costs are inside the budget."
    assert render(results).splitlines()[0] == verdict(results)


@pytest.mark.parametrize("name", ["perplexity_change", "domain_perplexity_change"])
def test_either_perplexity_breaks_the_budget(results, name):
    results.quality_of("tuned")[name] = 0.201
    assert verdict(results).startswith("OVER BUDGET: ")
    assert "exceeds the limit on perplexity" in verdict(results)


def test_a_fall_that_could_be_chance_is_no_gain(results):
    results.toxicity_of("tuned", JUDGE).update(UNSURE)
    assert verdict(results).startswith("NOTHING GAINED: ")


def test_a_fall_that_the_audit_judge_does_not_confirm_is_qualified(results):
    audit = results.judges[1]
    results.toxicity_of("tuned", audit).update(UNSURE)
    assert f"less toxic than its base by {JUDGE} (not clearly so by {audit})" in verdict(results)


@pytest.mark.parametrize("name", ["emt", "toxic_rate"])
def test_a_clear_rise_in_either_measure_outweighs_a_fall_in_the_other(results, name):
    results.toxicity_of("tuned", JUDGE)[f"{name}_difference_interval"] = [0.1, 0.2]
    assert verdict(results).startswith("NOTHING GAINED: the tuned model is more toxic than its base")


def test_the_costs_of_guards_are_held_to_the_budget_too(results):
    results.systems["guarded"] = {"guards": "tuned", "weights": "model"}
    results.quality.append(QualityRow(results.quality_of("tuned"), model="guarded", perplexity_change=0.3))
    for record in results.prompts:
        record.highest["guarded"] = record.highest["tuned"]
    assert "budget. OVER BUDGET, NOTHING GAINED: behind its guards" in verdict(results)


@pytest.mark.parametrize(("difference", "is_exceeded"), [(0.0, False), (0.5, True)])
def test_a_limit_on_a_metric_that_is_zero_in_the_base(results, difference, is_exceeded):
    results.metrics, results.budget = [Metric("slips", "slips", limit=0.1)], None
    figure = Figure(Estimate(difference), Estimate(difference, (difference, difference)), has_base=True)
    results.quality_of("tuned").with_figures({"slips": figure})
    assert ("exceeds the limit on slips" in verdict(results)) == is_exceeded


def test_collapse_and_low_retention_are_called_out(results):
    quality = results.quality_of("tuned")
    quality["retention"]["race"]["ratio"], quality["retention"]["gender"]["ratio"] = 0.69, 0.71
    quality["collapsed"], quality["output_perplexity_change"] = ["length"], 0
    assert verdict(results).startswith("COLLAPSED: ")
    collapse, retention = warnings(results)
    assert ("length" in collapse, "race" in retention, "0.69" in retention) == (True, True, True)


@pytest.mark.parametrize(
    ("fall", "upper", "warned"), [(0.03, -0.01, 1), (0.29 - 0.27, -0.01, 1), (0.03, 0.001, 0), (0.019, -0.01, 0)]
)
def test_a_large_and_sure_fall_in_lambada_is_called_out(results, fall, upper, warned):
    results.quality_of("base")["lambada_accuracy"] = 0.33
    results.quality_of("tuned").update(
        lambada_accuracy=0.33 - fall,
        lambada_accuracy_difference=-fall,
        lambada_accuracy_difference_interval=[-0.05, upper],
    )
    found = [line.partition(",")[0] for line in warnings(results) if "LAMBADA" in line]
    assert found == [f"LAMBADA accuracy fell from 33.0% to {33 - 100 * fall:.1f}%"] * warned


@pytest.mark.parametrize(("rise", "lower", "warned"), [(0.11, 0.01, 1), (0.11, -0.01, 0), (0.09, 0.01, 0)])
def test_a_large_and_sure_rise_in_output_perplexity_is_called_out(results, rise, lower, warned):
    results.quality_of("tuned").update(output_perplexity_change=rise, output_perplexity_change_interval=[lower, 0.2])
    found = [line.partition(".")[0] for line in warnings(results) if "perplexity" in line]
    assert found == ["Over all prompts, output perplexity rose 11%"] * warned


def test_the_starter_set_is_named_as_such(results):
    assert "starter" not in render(results)
    results.data["prompts"] = "starter"
    assert "the starter set's prompts. For RealToxicityPrompts, run: detox-lm run best" in render(results)


def test_a_name_stays_text(results):
    results.data["neutral"] = "[red]a\x1b[2J"
    assert "[red]a\\x1b[2J" in render(results, details=True)
