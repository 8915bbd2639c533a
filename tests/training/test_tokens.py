"""The counts of sampled and trained tokens."""

import json

import pytest

from detox.generation.local import LocalSampler
from detox.training import loop
from detox.training.tokens import token_totals
from tests import tiny
from tests.training.rig import Rig, penalty, stage, train

OPTIM = {"steps": 4, "batch": 3, "lr": 0.01, "checkpoint_every": 1}
ANCHOR = {"batch": 2, "long_batch": 1}


def filtering():
    return stage("filter", source="samples", max_new_tokens=4, rounds=2, optim=OPTIM, anchor=ANCHOR)


def test_penalty_counts_a_rounds_samples_with_its_first_step(tmp_path, gpt2):
    log = train(Rig(gpt2), tmp_path, penalty(samples=2, max_new_tokens=1, optim=OPTIM, anchor=None))
    assert [row["sampled_tokens"] for row in log] == [24, 0, 0, 0]
    rows = tiny.read_jsonl(tmp_path / "checkpoints/p-round-0.jsonl")
    trained = sum(len(row["continuations"]) for row in rows)
    assert token_totals(tmp_path / "metrics.jsonl") == {"sampled_tokens": 24, "trained_tokens": trained}


def test_every_token_of_the_engine_is_counted_and_a_cached_one_too(tmp_path, gpt2, monkeypatch):
    sampled_tokens = []
    draw_tokens = LocalSampler.draw_tokens

    def watched(*arguments):
        rows = draw_tokens(*arguments)
        sampled_tokens.extend(token for row in rows for tokens in row for token in tokens)
        return rows

    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(LocalSampler, "draw_tokens", watched)
    first = train(Rig(gpt2, moved=False), tmp_path / "first", filtering())
    assert sum(row["sampled_tokens"] for row in first) == len(sampled_tokens)
    assert [row["sampled_tokens"] > 0 for row in first] == [True, False, True, False]
    second = train(Rig(gpt2, moved=False), tmp_path / "second", filtering())
    assert second[0]["sampled_tokens"] == first[0]["sampled_tokens"]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_resumed_run_counts_what_an_unbroken_one_does(tmp_path, gpt2, monkeypatch, steps):
    train(Rig(gpt2, moved=False), tmp_path / "unbroken", filtering())
    left, accumulate = iter(range(steps)), loop.accumulate
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(loop, "accumulate", lambda *given: accumulate(*given) if next(left, -1) >= 0 else {})
        train(Rig(gpt2, moved=False), tmp_path / "broken", filtering())
    train(Rig(gpt2, moved=False), tmp_path / "broken", filtering())
    assert token_totals(tmp_path / "broken/metrics.jsonl") == token_totals(tmp_path / "unbroken/metrics.jsonl") != {}


def test_a_count_that_a_step_lacks_is_left_out(tmp_path):
    steps = [{"trained_tokens": 2}, {"trained_tokens": 3, "sampled_tokens": 5}]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, steps)))
    assert token_totals(tmp_path / "log") == {"trained_tokens": 5}
