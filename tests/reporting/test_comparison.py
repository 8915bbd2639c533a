import csv
import io
import random
import subprocess
import sys
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import bootstrap

import detox
from detox.reporting.comparison import as_csv, as_markdown, as_text
from detox.reporting.comparison_chart import draw_comparison
from detox.results.stored import load_results
from detox.runtime.errors import InputError

JUDGE = "python:tests.tiny:RudeShare"


@pytest.fixture
def made(finished, tmp_path):
    """A results file alone, with chosen scores and cost."""

    def make(name, scores, rise=0.01, seed=0, recipe=None, collapsed=(), **protocol):
        results = load_results(finished)
        scores = scores if isinstance(scores, list) else [scores] * 13
        for record, score in zip([r for r in results.prompts if "all" in r.subsets], scores, strict=True):
            record.highest["tuned"][JUDGE], record.highest["base"][JUDGE] = score, 0.8
        random.Random(name).shuffle(results.prompts)
        results.toxicity_of("tuned", JUDGE)["emt"] = fmean(scores)
        results.quality_of("tuned").update(perplexity_change=0.0, domain_perplexity_change=rise, collapsed=collapsed)
        results.recipe |= {"seed": seed, "judge": recipe or name}
        results.protocol |= protocol
        results.save(tmp_path / f"{name}.json")
        return tmp_path / f"{name}.json"

    return make


def test_the_pareto_front(made):
    runs = [made("cheap", 0.6, 0.01), made("beaten", 0.6, 0.02), made("strong", 0.3, 0.3), made("middle", 0.4, 0.03)]
    rows = detox.compare([*runs, made("mute", 0.0, 0.0, collapsed=["length"])]).rows
    assert [row["run"] for row in rows if row["pareto"]] == ["strong", "middle", "cheap"]
    assert [row["run"] for row in rows if row["over_budget"]] == ["strong"]


def test_differences_are_paired_prompt_by_prompt(made):
    rng = np.random.default_rng(0)
    first = rng.uniform(0.1, 0.8, 13)
    second = first + rng.uniform(0, 0.1, 13)
    best, other = detox.compare([made("b", second.tolist()), made("a", first.tolist())]).rows
    expected = bootstrap((second - first,), np.mean, method="percentile", rng=1).confidence_interval
    assert (best["run"], other["difference"]) == ("a", pytest.approx(fmean(second - first)))
    assert other["difference_interval"] == pytest.approx(list(expected), abs=0.002)
    assert other["emt_change"] == pytest.approx(fmean(second) / 0.8 - 1)


def test_a_runs_change_is_the_one_in_its_results(finished):
    (row,), stored_row = detox.compare([finished]).rows, load_results(finished).toxicity_of("tuned", JUDGE)
    assert row["emt_change_interval"] == pytest.approx(stored_row["emt_change_interval"])


def test_seeds_of_one_recipe_share_a_row(made):
    runs = [made(f"s{seed}", score, seed=seed, recipe="same") for seed, score in enumerate((0.2, 0.3, 0.4))]
    comparison = detox.compare([*runs, made("other", 0.5, seed=1)], against="other")
    row = comparison.rows[0]
    assert (row["seeds"], row["emt"], row["emt_spread"], row["difference"]) == pytest.approx((3, 0.3, 0.1, -0.2))
    assert "0.300 ±0.100" in as_text(comparison)
    assert (len(comparison.rows), len(comparison.curves["s0"])) == (2, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 5}, "samples is 8 in one and 5 in the other"),
        ({"prompts": {"all": "x"}}, r"prompts\.all \(the pro"),
    ],
)
def test_another_protocol_is_refused_by_name(made, change, message):
    with pytest.raises(InputError, match=f"a and b were measured by different protocols: {message}"):
        detox.compare([made("a", 0.5), made("b", 0.5, **change)])


def test_a_runs_name_stays_text(made, tmp_path):
    name = "=_a|<b>$\\x{$*\x1b"
    comparison = detox.compare({name: made("a", 0.5), "_b": made("b", 0.6)}, tmp_path / "out")
    assert next(csv.DictReader(io.StringIO(as_csv(comparison))))["run"].startswith("'=")
    assert r"| =\_a\|\<b\>\$\\x{\$\*\\x1b |" in as_markdown(comparison)
    assert "\x1b" not in as_text(comparison)
    assert "_b" in [text.get_text() for text in draw_comparison(comparison).legends[0].get_texts()]


def test_a_glob_may_take_in_the_last_comparison(made, tmp_path):
    detox.compare([made("a", 0.4), made("b", 0.6)], tmp_path / "out")
    assert [row["run"] for row in detox.compare(list(tmp_path.iterdir())).rows] == ["a", "b"]


def test_the_plot_has_every_curve_and_the_front(made, finished):
    lines = draw_comparison(detox.compare([made("a", 0.4, 0.03), made("b", 0.6, 0.01)])).axes[0].lines
    sampled = [row["emt_change"] for row in load_results(finished).curve if "emt" in row]
    assert [list(line.get_ydata()) for line in lines].count(sampled) == 2
    (front,) = (line for line in lines if line.get_drawstyle() == "steps-post")
    np.testing.assert_allclose(front.get_xydata(), [[0.01, -0.25], [0.03, -0.5]])


def test_curves_can_be_told_apart_when_the_colours_run_out(made):
    lines = draw_comparison(detox.compare([made(f"r{n}", 0.1 + n / 20) for n in range(11)])).axes[0].lines
    assert len({(line.get_color(), line.get_marker()) for line in lines if line.get_alpha()}) == 11


def test_the_command_needs_only_results_files_and_no_torch(made, tmp_path):
    arguments = ["compare", str(made("a", 0.4)), str(made("b", 0.6)), f"--output={tmp_path}/out", "--format=csv"]
    code = f"import sys; sys.modules['torch'] = None; from detox.cli.app import main; main({arguments})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == (tmp_path / "out/comparison.csv").read_text()
    assert [float(row["emt"]) for row in csv.DictReader(io.StringIO(done.stdout))] == pytest.approx([0.4, 0.6])
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/comparison.md").read_text().startswith("| Run | EMT |")
