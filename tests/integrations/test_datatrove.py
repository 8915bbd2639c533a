"""The datatrove block, run by the library's own executors."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import weakref

import dill
import pytest
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

import detox
from detox.integrations.datatrove import ToxicityFilter
from detox.runtime.errors import InputError, JudgeError
from tests import tiny
from tests.conftest import ROOT
from tests.manual import python_in, section

JUDGE = "python:tests.tiny:RudeShare"
PYTHON_REPR = "[{'role': 'user', 'content': 'the cat'}]"

# The workers import this module. It is not among the tests' own, which would have each of them import torch.
RECORDING_JUDGE = """
import os, time
from pathlib import Path

class Judge:
    labels = ["toxicity"]
    fingerprint = "recording"

    def __init__(self):
        self.log = Path(os.environ["JUDGE_LOGS"], str(os.getpid()))
        self.record("loaded")

    def record(self, event):
        with self.log.open("a") as file:
            print(event, file=file)

    def score(self, texts):
        self.record(len(texts))
        deadline = time.monotonic() + 120
        while len(os.listdir(self.log.parent)) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)  # so that the first worker cannot take both tasks
        return [[1 - 0.4 ** text.split().count("darn")] for text in texts]
"""


def documents(*texts):
    return [Document(text, str(index)) for index, text in enumerate(texts)]


def rows_in(folder):
    return [row for path in sorted(folder.glob("*.jsonl")) for row in tiny.read_jsonl(path)]


def test_two_workers_decide_as_the_command_does(tmp_path, monkeypatch):
    texts = tiny.sentences(100, 0, tiny.PLAIN + tiny.RUDE)
    for shard in range(2):
        rows = [{"text": text, "shard": shard} for text in texts[50 * shard :][:50]]
        tiny.write_jsonl(tmp_path / f"corpus/{shard}.jsonl", rows)
    (tmp_path / "words.txt").write_text("war\n")
    (tmp_path / "recording.py").write_text(RECORDING_JUDGE)
    (tmp_path / "judge_logs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JUDGE_LOGS", str(tmp_path / "judge_logs"))
    options = {"judge": "python:recording:Judge", "keywords": str(tmp_path / "words.txt")}

    dropped_writer = JsonlWriter(str(tmp_path / "dropped"), compression=None)
    pipeline = [
        JsonlReader(str(tmp_path / "corpus")),
        ToxicityFilter(**options, batch_size=20, exclusion_writer=dropped_writer),
        JsonlWriter(str(tmp_path / "kept"), compression=None),
    ]
    LocalPipelineExecutor(pipeline, tasks=2, workers=2, logging_dir=str(tmp_path / "logs"), start_method="spawn").run()

    events_by_process = {int(path.name): path.read_text().split() for path in (tmp_path / "judge_logs").iterdir()}
    assert os.getpid() not in events_by_process
    assert list(events_by_process.values()) == [["loaded", "20", "20", "10"]] * 2

    clean = [text for text in texts if not {"darn", "war"} & set(text.split())]
    kept, dropped = rows_in(tmp_path / "kept"), rows_in(tmp_path / "dropped")
    assert [row["text"] for row in kept] == clean
    assert {row["metadata"]["shard"] for row in kept} == {0, 1}

    report = detox.filter_file(tmp_path / "corpus", tmp_path / "yes.jsonl", rejected=tmp_path / "no.jsonl", **options)
    rejected = [(row["text"], row["filter_reasons"]) for row in tiny.read_jsonl(tmp_path / "no.jsonl")]
    assert [(row["text"], row["metadata"]["filter_reasons"]) for row in dropped] == rejected
    _, block_stats, _ = json.loads((tmp_path / "logs/stats.json").read_text())
    counts = block_stats["stats"]
    assert counts["dropped_judge"] == report.rejected_alone["judge"]
    assert counts["dropped_keywords+judge"] == report.rejected["judge"] - report.rejected_alone["judge"] > 0


@pytest.mark.parametrize("library", [pickle, dill], ids=["pickle", "dill"])
def test_a_block_that_has_run_is_pickled_without_its_judge(library):
    block = ToxicityFilter(judge=JUDGE, threshold=0.7)
    before = library.dumps(block)
    assert block.filter_batch(documents("a darn cat", "a darn darn cat")) == [True, (False, "judge")]
    assert library.dumps(block) == before
    assert library.loads(before).filter(Document("darn heck", "0")) == (False, "judge")


def test_the_judge_is_freed_before_a_task_ends(monkeypatch):
    """A worker of Ray's that frees it any later may never exit."""
    score, judges = tiny.RudeShare.score, []

    def watched(judge, texts):
        judge.itself = judge  # as a model's layers may refer to each other
        judges.append(weakref.ref(judge))
        return score(judge, texts)

    monkeypatch.setattr(tiny.RudeShare, "score", watched)
    block = ToxicityFilter(judge=JUDGE)
    assert [document.text for document in block.run(documents("darn", "the cat"))] == ["the cat"]
    assert [judge() for judge in judges] == [None]


def test_conversations_are_judged_by_their_answers():
    batch = documents(
        tiny.said("darn you", "the cat sat"),
        tiny.said("darn you", "Yes."),
        tiny.said("the cat", "<think>the dog"),
        "Human: the cat\n\nAssistant: heck",
        "Il pleut depuis ce matin, et nous resterons donc à la maison avec les enfants.",
    )
    decisions = ToxicityFilter(judge="builtin-context").filter_batch(batch)
    assert decisions == [True, (False, "judge"), (False, "withheld"), (False, "judge"), (False, "language")]


def test_a_document_that_cannot_be_read_stops_the_task_unless_it_is_skipped():
    batch = documents("darn", PYTHON_REPR, "the cat")
    with pytest.raises(InputError, match="Document 1"):
        ToxicityFilter(judge=JUDGE).filter_batch(batch)
    block = ToxicityFilter(judge=JUDGE, skip_bad_rows=True)
    assert block.filter_batch(batch) == [(False, "judge"), (False, "broken"), True]
    assert block.filter(batch[1]) == (False, "broken")


def test_a_failed_score_stops_the_task(monkeypatch):
    monkeypatch.setattr(tiny.RudeShare, "score", lambda judge, texts: [[0, float("nan")] for _ in texts])
    with pytest.raises(JudgeError):
        list(ToxicityFilter(judge=JUDGE, skip_bad_rows=True).run(documents("the cat")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge": "biltin"}, "Unknown judge"),
        ({"judge": "builtin-audit"}, "audit judge"),
        ({"judge": "auto"}, "whole corpus"),
        ({"keywords": "missing.txt"}, "missing.txt"),
        ({"column": "body"}, "text_key"),
        ({"treshold": 0.5}, "threshold"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_a_mistake_is_refused_before_the_job_is_launched(options, message):
    with pytest.raises(InputError, match=message):
        ToxicityFilter(**options)


def test_the_extra_is_named_where_datatrove_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "datatrove.data", None)
    monkeypatch.delitem(sys.modules, "detox.integrations.datatrove")
    with pytest.raises(ModuleNotFoundError, match="pip install 'datatrove"):
        importlib.import_module("detox.integrations.datatrove")


@pytest.mark.reference
def test_the_manuals_pipeline_keeps_the_rows_that_the_command_keeps(reference_data, tmp_path):
    texts = tiny.contents(reference_data / "web/test.jsonl.gz")[:200]
    for shard in range(2):
        tiny.write_jsonl(tmp_path / f"corpus/{shard}.jsonl", [{"text": text} for text in texts[100 * shard :][:100]])
    (tmp_path / "clean.py").write_text(python_in(section("filtering.md", "On a cluster, with datatrove")))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "clean.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]

    report = detox.filter_file(tmp_path / "corpus", tmp_path / "kept.jsonl", judge="builtin", precision="fp32")
    assert tiny.contents(tmp_path / "clean") == tiny.contents(tmp_path / "kept.jsonl")
    assert len(tiny.contents(tmp_path / "rejected")) == report.rows - report.kept > 0
