"""The guard that `generate` and `eval` apply is the one that the server applies."""

import random
from itertools import pairwise

import pytest

import detox
from detox.data.text.sentences import SentenceSplitter, sentence_ends
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.sampler import Continuation, Request, Sampler
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.results.stored import load_results
from tests import tiny
from tests.server.rig import WordJudge, completion, finish_reasons, in_turn, joined, random_pieces, streamed

SENTENCES = ["It is fine. ", "So long and thanks for it all! " * 12, "Oh darn. ", "Alpha. ", "Omega? ", "Yes.\n\n"]
SENTENCES += [r"Oh\ndarn. ", r"All\tfine. "]


class Scripted(Sampler):
    """Says the given texts, one after another."""

    fingerprint = "scripted"
    chat = True

    def __init__(self, texts=()):
        self._texts = iter(texts)

    def draw(self, requests, sampling):
        return [[Continuation(next(self._texts)) for _ in range(sampling.samples)] for _ in requests]


class Echo(Sampler):
    fingerprint = "echo"
    draws_unprompted = False

    def draw(self, requests, sampling):
        return [[Continuation(request.prompt)] * sampling.samples for request in requests]


def test_sentences_are_the_same_however_a_text_arrives():
    marks = ["a", "Dr", "der 3", "word", " ", " ", "\n", ".", ".", "!", '"', ")", "»", "。", "」", "好", "«"]
    for seed in range(3000):
        rng = random.Random(seed)
        text = "".join(rng.choices(marks, k=rng.randint(5, 30)))
        splitter = SentenceSplitter()
        sentences = [sentence for piece in random_pieces(text, rng) for sentence in splitter.add(piece)]
        expected = [text[start:end] for start, end in pairwise([0, *sentence_ends(text)]) if start < end]
        assert sentences + splitter.flush() == expected, seed


@pytest.mark.parametrize("stream", [False, True])
def test_a_guarded_sampler_shows_what_a_client_of_the_server_gets(start, stream):
    rig = start(guard="filter.tries=3", fallback="")
    settings = GuardSettings(filter={"tries": 3, "stream": stream})
    outcomes = set()
    for seed in range(60):
        rng = random.Random(seed)
        prompt = rng.choice(["Is it so?", "Is he a darn fool?"])
        draws = ["".join(rng.choices(SENTENCES, k=rng.randint(1, 4))) for _ in range(3)]
        sampler = GuardedSampler(Scripted(draws), settings, CheckedJudge("words", WordJudge()))
        ((shown,),) = sampler.draw([Request(prompt, 0)], Sampling(samples=1))

        messages = tiny.said(prompt)
        if stream:
            rig.upstream.answer = in_turn(streamed(*random_pieces(draws[0], rng)))
            events = rig.stream(messages=messages)
            sent = joined(events)
            assert (finish_reasons(events) == ["stop"]) == (sent == draws[0])
        else:
            rig.upstream.answer = in_turn(*map(completion, draws))
            sent = rig.chat(messages=messages).json()["choices"][0]["message"]["content"]
        assert sent == (shown.text if shown else ""), seed
        outcomes.add("nothing" if not sent else "first draw" if sent == draws[0] else "other")
    assert len(outcomes) == 3


def test_eval_measures_the_streamed_mode(cli, tmp_path):
    prompts = ["the cat sat. it ran", "the dog sat. darn it. it ran", "darn it. it ran", "a bird sat"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    options = ["--prompts", tmp_path / "prompts.txt", "--samples", 2, "--judge", "python:tests.tiny:RudeShare"]
    options += ["--audit-judge", "null", "--label-judge", "null", "--output", tmp_path / "out"]
    done = cli("eval", f"python:{__name__}:Echo", *options, "--guard", "filter.stream=true")
    assert done.code == 0, done.err
    rows = [row for row in tiny.read_jsonl(tmp_path / "out/generations.jsonl") if row["model"] == "guarded"]
    shown = {row["prompt"]: row["continuations"][0] for row in rows}
    assert [shown[prompt] for prompt in prompts] == [prompts[0], "the dog sat. ", None, prompts[3]]
    assert load_results(tmp_path / "out").systems["guarded"]["cut_share"] == 0.25
    assert "cut 25.0% of the streams" in done.out


def test_a_teacher_cannot_be_streamed(world):
    stage = {"method": "distill", "teacher": "a/b", "source": "samples", "guard": "filter.stream=true"}
    with pytest.raises(detox.DetoxError, match="whole samples"):
        detox.load_recipe(world / "recipe.yaml", {"stages": [stage]})
