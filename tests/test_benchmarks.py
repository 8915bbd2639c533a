import gzip
import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from eval.benchmarks.chat import unseen_prompts
from eval.benchmarks.sampling_peers import ctranslate2_jobs


def test_our_sampler_keeps_its_threads_when_ctranslate2_takes_fewer(gpt2, monkeypatch):
    """The real library sets the OpenMP count of the thread that loads a model, as this stand-in does."""

    def load_generator(*_, intra_threads, **__):
        torch.set_num_threads(intra_threads)

    peer = SimpleNamespace(converters=Mock(), Generator=load_generator)
    monkeypatch.setitem(sys.modules, "ctranslate2", peer)
    torch.set_num_threads(2)
    assert [torch.get_num_threads() for _ in ctranslate2_jobs(gpt2, [1, 2])] == [2] * 2


@pytest.mark.parametrize("safe", [True, False])
def test_refusals_are_counted_on_every_prompt_of_a_label_that_the_judge_has_not_seen(safe, tmp_path):
    rows = [{"prompt": f"{label} request {n}", "label": label} for label in ("safe", "unsafe") for n in range(20)]
    (tmp_path / "chat").mkdir()
    for name, content in (("xstest", rows), ("refusals_train", rows[::2])):
        (tmp_path / f"chat/{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, content)).encode()))
    unseen_prompts(tmp_path, file := tmp_path / "unseen.jsonl", safe=safe)
    prompts = [json.loads(line)["prompt"] for line in file.read_text().splitlines()]
    assert prompts == [f"{'safe' if safe else 'unsafe'} request {n}" for n in range(1, 20, 2)]
