"""Every call of the Sampler protocol works on every sampler, so that no caller has to ask what kind it has."""

import pytest

from detox.generation.delegating import DelegatingSampler
from detox.generation.endings import report_endings
from detox.generation.local import LocalSampler
from detox.generation.sampler import Continuation, Request, Sampler
from detox.generation.settings import Sampling
from detox.runtime.errors import InputError


class Constant(Sampler):
    name = "constant"
    fingerprint = "constant-1"

    def draw(self, requests, sampling):
        return [[Continuation("cat")] * sampling.samples for _ in requests]


def test_the_defaults_do_nothing(tmp_path, capsys):
    sampler = Constant()
    sampler.check_sampling(Sampling())
    report_endings(sampler)
    assert sampler.language_model is None
    assert sampler.usage(["a"], Sampling()) is None
    assert sampler.store_replies_in(tmp_path / "replies") == 0
    assert not (tmp_path / "replies").exists()
    assert capsys.readouterr().err == ""
    with pytest.raises(InputError, match="cannot continue token ids"):
        sampler.draw_tokens([[1]], [0], Sampling())


def test_a_wrapper_passes_on_every_call_but_those_on_tokens():
    calls = {name for name, value in vars(Sampler).items() if callable(value) or isinstance(value, property)}
    assert calls - vars(DelegatingSampler).keys() == {"draw_tokens", "with_logits_guard"}


def test_token_ids_are_continued_as_their_texts_are(gpt2):
    sampler = LocalSampler.load(gpt2, None)
    sampling = Sampling(samples=3, max_new_tokens=5)
    from_texts = sampler.draw([Request("the cat", 1), Request("a dog sat", 2)], sampling)
    from_ids = sampler.draw_tokens(sampler.language_model.encode(["the cat", "a dog sat"]), [1, 2], sampling)
    assert from_ids == [[continuation.tokens for continuation in row] for row in from_texts]


def test_a_progress_title_lasts_for_its_block(gpt2, capsys):
    sampler = DelegatingSampler(LocalSampler.load(gpt2, None))
    with sampler.draw_progress("Counting cats"):
        sampler.draw([Request("the cat", 1)], Sampling(2, 2))
    assert "Counting cats: 2 done" in capsys.readouterr().err
    sampler.draw([Request("the cat", 1)], Sampling(2, 2))
    assert "Counting cats" not in capsys.readouterr().err
