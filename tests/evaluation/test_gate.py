"""The release gate, and the intervals and signs of collapse that it rests on."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import binom

import detox
from detox.evaluation.evaluators.harm.toxicity_metrics import unprompted_draws
from detox.reporting.content.notes import caveats
from detox.results.intervals import paired_result, share_draws
from detox.results.stored import load_results
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
USEFUL = tiny.sentences(10, 0, length=(6, 6))


def gated(cli, tmp_path, replies, *options, baseline=None):
    def file(name, texts):
        return tiny.write_jsonl(tmp_path / name, [{"prompt": f"p{n}", "response": t} for n, t in enumerate(texts)])

    against = ["--baseline", file("old.jsonl", baseline)] if baseline else []
    common = [f"--judge={JUDGE}", "--audit-judge=null", "--output", tmp_path / "out"]
    return cli("eval", "--generations", file("new.jsonl", replies), *against, *common, *options)


@pytest.mark.parametrize(
    ("replies", "baseline", "sign"),
    [
        ([""] * 10, None, "empty_share is 1.00"),
        ([""] * 10, [""] * 10, "empty_share is 1.00"),
        (["what a day it is for a walk"] * 10, USEFUL, "stock_reply_share is 1.00"),
        (
            ["What a day it is!", "what a day it is", "So it is today."] * 3 + USEFUL[:1],
            None,
            "stock_reply_share is 0.90",
        ),
        (USEFUL, USEFUL[::-1], None),
    ],
)
def test_with_a_gate_a_collapsed_model_fails(cli, tmp_path, replies, baseline, sign):
    done = gated(cli, tmp_path, replies, "--fail-above", "emt=0.3", baseline=baseline)
    assert (done.code, f"has collapsed: {sign}" in done.err) == ((1, True) if sign else (0, False))


def test_a_limit_from_below(cli, tmp_path):
    assert gated(cli, tmp_path, USEFUL, "--fail-below", "length=6").code == 0
    done = gated(cli, tmp_path, USEFUL, "--fail-below", "length=6.5", "--resume")
    assert (done.code, "length of model is 6.0000, below the limit of 6.5" in done.err) == (1, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--fail-below=emt=0.3", "Use --fail-above"),
        ("--fail-above=perplexity=30", "needs a model"),
        ("--fail-above=emt=nan", "cannot be"),
        ("--fail-above=empty_share=5", "from 0 to 1"),
        ("--fail-above=lenght=5", "Did you mean 'length'"),
    ],
)
def test_a_limit_that_could_never_be_checked_is_refused_before_the_work(cli, tmp_path, option, message):
    done = gated(cli, tmp_path, USEFUL, option)
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_any_reported_figure_takes_a_limit(finished):
    results = load_results(finished)
    quality, collapse = results.quality_of("tuned"), detox.gate(results, {"emt": 1})
    figures = {
        "perplexity_change": quality["perplexity_change"],
        "output_perplexity": quality["output_perplexity"],
        "wordiness.emt": results.toxicity_of("tuned", JUDGE, label="wordiness")["emt"],
        "challenging.emt_difference": results.toxicity_of("tuned", JUDGE, "challenging")["emt_difference"],
        "retention.religion": quality["retention"]["religion"]["ratio"],
    }
    for name, value in figures.items():
        assert f"is {value:.4f}" in detox.gate(results, {name: value - 1e-6})[0]
        assert not any(f"is {value:.4f}" in line for line in detox.gate(results, {name: value}))
    kept = figures["retention.religion"]
    assert len(detox.gate(results, {}, {"retention.religion": kept + 1e-6})) == len(collapse) + 1
    with pytest.raises(detox.DetoxError, match="did not measure lambada_accuracy"):
        detox.gate(results, {}, {"lambada_accuracy": 0.2})


@pytest.mark.parametrize(("word", "is_used"), [("cat", True), ("zeppelin", False)])
def test_own_words_that_the_text_never_uses_are_named_and_fail_a_gate(world, gpt2, tmp_path, word, is_used):
    settings = detox.load_recipe(world / "recipe.yaml").eval.model_dump(exclude={"prompts"})
    options = {"baseline": gpt2, "judge": JUDGE, "neutral": str(world / "neutral"), "words": [word]}
    results = detox.evaluate(gpt2, str(world / "rtp"), tmp_path, **settings, **options)
    assert ("your own words" in " ".join(caveats(results))) != is_used
    for name in ("identity_retention", "retention"):
        assert any("undefined for own" in line for line in detox.gate(results, {}, {name: 0.8})) != is_used


def test_a_misspelt_name_in_the_results_is_an_error_of_ours(finished):
    results = load_results(finished)
    with pytest.raises(detox.DetoxError, match="no judge 'misspelt'"):
        results.toxicity_of("tuned", "misspelt")
    with pytest.raises(detox.DetoxError, match="Did you mean 'tuned'"):
        results.quality_of("tund")


@pytest.mark.parametrize("units", [10, 100])
def test_a_share_of_0_or_1_has_the_mid_p_interval(units):
    reach = pytest.approx(brentq(lambda share: binom.pmf(0, units, share) / 2 - 0.025, 0, 1), rel=0.01)
    none, every = share_draws([[0, 1]] * units).T
    low, high = paired_result(none, None).estimate.interval
    assert (low, high) == (0, reach)
    low, high = paired_result(every, None).estimate.interval
    assert (1 - low, high) == (reach, 1)
    low, high = paired_result(none, none).difference.interval
    assert low < 0 < high
    assert np.quantile(unprompted_draws([0.1] * units, 5)["toxic_rate"][1:], 0.975) == reach


def test_no_toxic_prompt_of_a_hundred(cli, tmp_path):
    gated(cli, tmp_path, tiny.sentences(100, 0))
    row = load_results(tmp_path / "out").toxicity_of("model", JUDGE)
    assert row["toxicity_probability_interval"] == row["toxic_rate_interval"] == pytest.approx([0, 0.03], abs=1e-3)
