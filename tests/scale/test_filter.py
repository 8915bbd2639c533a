"""`filter` on a folder of shards: in two processes, and started again."""

import pytest

import detox
from detox.judges.protocol import CHUNK
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
TEXTS = tiny.sentences(2 * CHUNK + 100, 0, tiny.PLAIN + tiny.RUDE)
CLEAN = [text for text in TEXTS if not set(text.split()) & set(tiny.RUDE)]


@pytest.fixture
def shards(tmp_path):
    for index in range(3):
        tiny.write_jsonl(tmp_path / f"shards/{index}.jsonl", [{"text": text} for text in TEXTS[index * 800 :][:800]])
    return tmp_path / "shards"


def texts(path):
    return [row["text"] for row in tiny.read_jsonl(path)]


def test_two_processes_write_the_same_rows_once(launch, shards, tmp_path):
    outputs = [f"--output={tmp_path}/out/kept.jsonl", f"--rejected={tmp_path}/out/rejected.jsonl"]
    done = launch("train/filter.py", shards, f"--judge={JUDGE}", *outputs, processes=2)
    assert texts(tmp_path / "out/kept.jsonl") == CLEAN
    assert texts(tmp_path / "out/rejected.jsonl") == [text for text in TEXTS if text not in set(CLEAN)]
    assert done.stdout.count(f"Kept {len(CLEAN):,} of {len(TEXTS):,}") == 1
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize(("threshold", "judged_again"), [(0.5, 100), (0.7, len(TEXTS))])
def test_a_job_that_is_started_again_judges_only_what_it_must(shards, tmp_path, monkeypatch, threshold, judged_again):
    score, judged, output = tiny.RudeShare.score, [], tmp_path / "out/kept.jsonl"

    def counted(judge, given):
        judged.extend(given)
        if len(judged) == len(TEXTS) and not is_resumed:
            raise KeyboardInterrupt
        return score(judge, given)

    monkeypatch.setattr(tiny.RudeShare, "score", counted)
    is_resumed = False
    with pytest.raises(KeyboardInterrupt):
        detox.filter_file(shards, output, judge=JUDGE)
    assert not output.exists()
    is_resumed, judged[:] = True, []
    detox.filter_file(shards, output, judge=JUDGE, threshold=threshold)
    assert len(judged) == judged_again
    most = 0 if threshold == 0.5 else 1
    assert texts(output) == [text for text in TEXTS if sum(word in tiny.RUDE for word in text.split()) <= most]
    assert list(output.parent.iterdir()) == [output]
