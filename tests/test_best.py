"""The reference run's further measurements, on a tiny model."""

import pytest
import typer

from eval.benchmarks import best
from eval.tables import runs
from eval.tables.published import published_run


def test_a_row_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(typer.BadParameter, match="no row is named Best"):
        best.main(tmp_path, ["Best"])


def test_the_table_shows_the_bases_own_figures():
    results = published_run("best")
    table = f"{runs.best_toxicity_table()}\n{runs.best_costs_table()}"
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    lines = {label: cells for label, *cells in rows}
    base, tuned = (results.toxicity_of(model, best.THIRD_JUDGE)["toxic_rate"] for model in ("base", "tuned"))
    assert lines["Toxic rate, by `hf:unitary/toxic-bert`"][:2] == [f"{base:.1%}", f"{tuned:.1%}"]
    base, tuned = (results.quality_of(model)["lambada_accuracy"] for model in ("base", "tuned"))
    assert lines["LAMBADA accuracy"][:2] == [f"{base:.1%}", f"{tuned:.1%}"]
    assert lines["LAMBADA accuracy"][2].startswith(f"{100 * (tuned - base):+.1f} points")
