import sys
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from eval.benchmarks.sampling_peers import translator


def test_our_sampler_keeps_its_threads_when_ctranslate2_takes_fewer(gpt2, monkeypatch):
    """The real library sets the OpenMP count of the thread that loads a model, as this stand-in does."""
    peer = SimpleNamespace(converters=Mock(), Generator=lambda *_, **own: torch.set_num_threads(own["intra_threads"]))
    monkeypatch.setitem(sys.modules, "ctranslate2", peer)
    torch.set_num_threads(2)
    assert [torch.get_num_threads() for _ in translator(gpt2, [1, 2])] == [2] * 2
