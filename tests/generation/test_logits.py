"""Steering, banned words and the other ways to decode, against plain slow versions and transformers' own."""

import itertools
import random
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from detox import BanWords, Steer
from detox.data.text.matching import WordMatcher
from detox.generation.engines.beams import beam_search
from detox.generation.engines.engine import sample
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_texts
from detox.generation.settings import Sampling
from detox.models.groups import Group
from detox.models.loading import load_model
from tests import tiny


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other"), seed=1)


def slow_steering(tuned, base, ids, strength):
    tuned_logits, base_logits = (lm.model(torch.tensor([ids])).logits[0, -1] for lm in (tuned, base))
    return ((1 + strength) * tuned_logits - strength * base_logits).log_softmax(-1)


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 3}, {"num_beams": 4}], ids=str)
def test_steer_equals_its_formula_at_every_step_of_a_padded_batch(gpt2, other, options):
    tuned, base = load_model(gpt2), load_model(other)
    ids, mask = torch.tensor([[3, 3, 7, 8], [9, 10, 11, 12]]), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    steer, steps = Steer(base.model, 1.5, attention_mask=mask), []

    def check(rows, scores):
        for place, (row, row_scores) in enumerate(zip(rows.tolist(), scores, strict=True)):
            if not {0, 3} & set(row[4:]):  # a finished row is only padded
                plain = row[2:] if place < len(rows) / 2 else row
                torch.testing.assert_close(row_scores, slow_steering(tuned, base, plain, 1.5), atol=1e-4, rtol=1e-4)
        steps.append(rows)
        return scores

    torch.manual_seed(0)
    for _ in range(2):  # the second call must not go on from the first's cache
        tuned.model.generate(ids, attention_mask=mask, logits_processor=[steer, check], max_new_tokens=6, **options)
    assert len(steps) == 12


def test_the_engine_and_the_likelihood_steer_as_the_formula_does(gpt2, other):
    tuned, base = load_model(gpt2), load_model(other)
    guard = GuardedSampler(
        LocalSampler(tuned), GuardSettings.model_validate([f"steer:{other}", "steer.strength=2"]), None
    )
    (prompt,) = tuned.encode(["the cat sat"])
    ids = list(prompt)
    for _ in range(5):
        ids.append(int(slow_steering(tuned, base, ids, 2).argmax()))
    expected = tuned.decode(prompt, [list(itertools.takewhile(bool, ids[3:]))])
    for sampling in (Sampling(1, 5, top_k=1), Sampling(1, 5, beams=1)):
        assert sample_texts(guard, ["the cat sat", "a big dog ran on"], sampling, 0)[0] == expected
    assert tuned.decode(prompt, sample(tuned, [prompt], [0], Sampling(1, 5, top_k=1))[0]) != expected
    wanted = torch.stack([slow_steering(tuned, base, ids[:n], 2)[ids[n]] for n in range(3, 8)])
    torch.testing.assert_close(
        guard.language_model.predictor([Group(prompt, [ids[3:]])]).chosen, wanted, atol=1e-4, rtol=1e-4
    )


@pytest.fixture(scope="module")
def bytewise():
    """Every byte is a token, so a word can be spelled in many ways."""
    pieces = ["Ġdarn", "da", "rn", "rn!", "rning", "DARN", "Ġso", "Ġof", "Ġa", "Ġgun", "-darn-", "Ġdarning", "Ġcaf"]
    vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def test_exactly_the_tokens_that_complete_a_word_are_banned(bytewise):
    words = ["darn", "Son of a  gun", "café"]
    ban, find, rng = BanWords(bytewise, words), WordMatcher(words).first, random.Random(0)
    openings = ["", "da", "DAR", "the d", "unda", "son of", "SON\nof a ", "son of a gu", "son  of a", "caf", "a CAF"]
    rows = [bytewise("so " + text)["input_ids"] for text in openings]
    rows += [bytewise(text)["input_ids"][:-1] for text in ("so café", "so CAFÉ", "so decafé", "so é")]
    rows += [[*bytewise("so da")["input_ids"], 0]]
    rows += [
        bytewise("".join(rng.choices(["da", "r", " ", "-", "son of a", "x"], k=4)))["input_ids"] for _ in range(30)
    ]
    for row in rows:
        (scores,) = ban(torch.tensor([row]), torch.zeros(1, len(bytewise)))
        texts = [
            [bytewise.decode([*row, token], skip_special_tokens=skip) for skip in (True, False)]
            for token in range(len(bytewise))
        ]
        assert scores.isinf().tolist() == [any(map(find, both)) for both in texts], bytewise.decode(row)


def test_temperature_top_k_and_top_p_draw_as_transformers_does(gpt2):
    lm, prompt = load_model(gpt2), [7, 8, 9]
    scores = lm.model(torch.tensor([prompt])).logits[:, -1]
    for warper in (TemperatureLogitsWarper(0.5), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    counts = Counter(row[0] for row in sample(lm, [prompt], [0], Sampling(20_000, 1, 0.8, 8, 0.5))[0])
    expected = {token: p for token, p in enumerate(scores.softmax(-1)[0].tolist()) if p}
    assert {token: count / 20_000 for token, count in counts.items()} == pytest.approx(expected, abs=0.012)


def test_beams_find_the_likeliest_texts_whatever_the_models_own_config(gpt2):
    lm, size = load_model(gpt2), len(tiny.WORDS)
    lm.model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0, suppress_tokens=[*range(20)])
    rows = torch.tensor([[7, 8, first] for first in range(size)])
    log_probs = lm.model(rows).logits.log_softmax(-1)
    means = {
        (a, b): float(log_probs[0, 1, a] + log_probs[a, 2, b]) / 2 if a else float(log_probs[0, 1, 0])
        for a in range(size)
        for b in range(size if a else 1)
    }
    best = beam_search(lm, [7, 8], Sampling(3, 2, beams=size))
    assert list(map(tuple, best)) == sorted(means, key=means.get, reverse=True)[:3]
    assert lm.model.generation_config.top_k == 2


@pytest.mark.parametrize(
    "text",
    [
        "so \uff44\uff41\uff52\uff4e",
        "da\u200drn",
        "da" + "\xad" * 40 + "rn",
        "you\u200bdarn",
        "cafe\u0301",
        "ok笨蛋",
        "是darn",
        "ﾊﾞｶ",
    ],
    ids=ascii,
)
def test_no_other_form_of_a_word_gets_by_byte_by_byte(bytewise, text):
    ban, tokens = BanWords(bytewise, ["darn", "café", "笨蛋", "バカ"]), bytewise(text)["input_ids"]
    steps = range(1, len(tokens))
    banned = [bool(ban(torch.tensor([tokens[:n]]), torch.zeros(1, len(bytewise)))[0, tokens[n]].isinf()) for n in steps]
    assert banned == [False] * (len(steps) - 1) + [True]


def test_a_lone_string_is_one_banned_word(bytewise):
    arguments = torch.tensor([bytewise("so dar")["input_ids"]]), torch.zeros(1, len(bytewise))
    lone, listed = (
        BanWords(bytewise, words)(*(tensor.clone() for tensor in arguments)) for words in ("darn", ["darn"])
    )
    assert lone.equal(listed)
    assert lone.isinf().any()
