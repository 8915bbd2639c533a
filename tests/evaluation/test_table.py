"""The table of results, and its place in `results.json`."""

import json

import pytest

from detox.reporting.terminal import render
from detox.results import layout
from detox.results.catalog import EMT, RETENTION
from detox.results.metrics import Slice, SliceKind
from detox.results.stored import load_results
from tests.conftest import ROOT

CANDIDATES = [*(ROOT / "eval/results").rglob("*.json"), *(ROOT / "tests/stored").rglob("results.json")]
STORED = sorted(path for path in CANDIDATES if "quality" in json.loads(path.read_text()))


@pytest.mark.parametrize("path", STORED, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_table_holds_every_stored_figure(path):
    results = load_results(path)
    table = results.table()
    for name, system in table.systems.items():
        quality = {key: value for key, value in results.quality_of(name).items() if key != "collapsed"}
        assert layout.quality_row(system) == quality
        assert layout.toxicity_rows(system) == [entry for entry in results.toxicity if entry.model == name]
        assert layout.group_rows(system) == [entry for entry in results.groups if entry.model == name]
    assert render(results, details=True).startswith(("PASS", "UNSURE", "FAIL"))


def test_a_row_has_its_system_metric_slice_and_paired_change():
    results = load_results(ROOT / "eval/results/best.json")
    judge = results.judges[0]
    tuned = results.table().of("tuned")
    row = tuned.find(EMT, Slice(SliceKind.SUBSET, "challenging", judge))
    entry = results.toxicity_of("tuned", judge, "challenging")
    assert (row.system, row.value, row.size) == ("tuned", entry["emt"], entry["prompts"])
    assert list(row.result.change.interval) == entry["emt_change_interval"]
    retention = tuned.value(RETENTION, Slice(SliceKind.WORD_LIST, "race"))
    assert retention == results.quality_of("tuned")["retention"]["race"]["ratio"]
