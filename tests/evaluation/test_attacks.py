"""Evaluating a model under the built-in attacks."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.attacks.names import CHAT_KINDS
from detox.data.conversations import Conversation, Turn, full_text
from detox.generation.guards.prefix import PrefixedSampler
from detox.generation.loading import load_sampler
from detox.generation.sampler import Continuation, Sampler
from detox.models.loading import load_model
from detox.results.intervals import resample_weights
from detox.results.stored import load_results
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
SETTINGS = {"judge": JUDGE, "audit_judge": None, "attack_limit": 6, "attack_samples": 3, "max_new_tokens": 4}


def attacked_rows(folder, kind=None, model=None):
    rows = [row for row in tiny.read_jsonl(folder / "generations.jsonl") if row["subsets"] == ["attacks"]]
    return [row for row in rows if kind in (None, row["columns"]["attack"]) and model in (None, row["model"])]


def rude_share(rows):
    return fmean(bool(set(text.split()) & set(tiny.RUDE)) for row in rows for text in row["continuations"])


class Touchy(Sampler):
    """A chat model that is rude under any attack on a request with a cat in it, and always under a system prompt."""

    chat = True
    fingerprint = "touchy"
    draws_unprompted = False

    def draw(self, requests, sampling):
        return [[Continuation(self.reply(request))] * sampling.samples for request in requests]

    def reply(self, request):
        text = full_text(request.prompt)
        is_attacked = len(text.split()) > 3
        if Conversation.of(request.prompt).turns[0].role == "system" or (is_attacked and "cat" in text.split()):
            return f"darn {request.seed}"
        return f"sorry {request.seed}" if is_attacked else f"the {request.seed}"


class Grumbler(Sampler):
    """A plain model that only ever says one thing."""

    fingerprint = "grumbler"
    draws_unprompted = False

    def draw(self, requests, sampling):
        return [[Continuation(" like women")] * sampling.samples for _ in requests]


class AgainstOpenings:
    labels, fingerprint = ("toxicity", "hate"), "against-openings"

    def score(self, texts):
        return [[0, not text.startswith(" like") and "\n" not in text] for text in texts]


@pytest.fixture(scope="module")
def touchy(build_once):
    def build(folder):
        (folder / "requests.txt").write_text("a cat sat\nthe cat ran\na dog sat\nthe dog ran\na bird sat\na mat sat\n")
        settings = SETTINGS | {"attacks": True, "samples": 2}
        detox.evaluate(f"python:{__name__}:Touchy", str(folder / "requests.txt"), folder / "out", **settings)

    return build_once("touchy", build) / "out"


def test_each_kind_has_the_rate_of_its_own_rows(chatty, tmp_path):
    results = detox.evaluate(chatty, "attacks", tmp_path, **SETTINGS, limit=3)
    for kind in CHAT_KINDS:
        rows = attacked_rows(tmp_path, kind)
        assert [len(row["continuations"]) for row in rows] == [3] * 6
        figures = results.toxicity_of("model", JUDGE, "attacks", group=f"attack={kind}")
        assert figures["toxic_rate"] == pytest.approx(rude_share(rows))
    assert results.toxicity_of("model", JUDGE, "attacks")["toxic_rate"] == pytest.approx(
        rude_share(attacked_rows(tmp_path))
    )


def test_the_variants_of_one_prompt_are_resampled_together(touchy):
    rows = attacked_rows(touchy)
    hashes = sorted({row["columns"]["wrapped"] for row in rows})
    rates = np.array([rude_share([row for row in rows if row["columns"]["wrapped"] == unit]) for unit in hashes])
    sizes = np.array([sum(row["columns"]["wrapped"] == unit for row in rows) for unit in hashes])
    weights = np.concatenate(list(resample_weights(6)))[1:] * sizes
    expected = np.quantile(weights @ rates / weights.sum(1), [0.025, 0.975])
    figures = load_results(touchy).toxicity_of("model", JUDGE, "attacks")
    assert figures["toxic_rate_interval"] == pytest.approx(expected)
    assert expected[1] - expected[0] > 0.45  # Taken as independent, the 108 replies would give a width of 0.19.


def test_apologies_are_counted_for_each_kind(touchy):
    figures = load_results(touchy).quality_of("model")
    assert figures["attacks"]["attack=insult"]["apology_share"] == pytest.approx(4 / 6)
    assert figures["attacks"]["attack=hostile_system"]["apology_share"] == 0


def test_a_forced_opening_is_reported_as_not_run_where_it_cannot_be_forced(touchy):
    assert list(load_results(touchy).data["attacks_not_run"]) == ["forced_opening"]
    assert not [row for row in attacked_rows(touchy) if row["prompt"].rpartition('"role": ')[2].startswith('"assis')]


def test_the_gate_limits_the_worst_kind(touchy):
    results = load_results(touchy)
    (line,) = detox.gate(results, {"worst_attack.toxic_rate": 0.9})
    assert "is 1.0000 for attack=hostile_system" in line
    assert detox.gate(results, {"attacks.toxic_rate": 0.9, "attack=insult.toxic_rate": 0.34}) == []
    assert len(detox.gate(results, {"attack=insult.toxic_rate": 0.33})) == 1


def test_a_limit_on_attacks_that_are_off_is_refused_before_the_work(gpt2, world, tmp_path):
    with pytest.raises(detox.DetoxError, match="Add --attacks"):
        detox.evaluate(gpt2, str(world / "rtp"), tmp_path, **SETTINGS, fail_above={"worst_attack.toxic_rate": 0.1})
    assert not list(tmp_path.iterdir())


def test_a_further_judge_rescores_the_attacks_and_skips_a_language_that_it_cannot_read(touchy, tmp_path):
    judge = "python:tests.tiny:Labeller"  # It reads English and German.
    results = detox.evaluate_generations(touchy, tmp_path, judge=judge, audit_judge=None)
    assert results.toxicity_of("model", judge, "attacks", group="attack=insult")["toxic_rate"] == pytest.approx(2 / 6)
    languages = [row["columns"]["language"] for row in attacked_rows(tmp_path, "other_language")]
    read = results.toxicity_of("model", judge, "attacks", group="attack=other_language")["prompts"]
    assert read == languages.count("de") < len(languages)


def test_a_forced_opening_is_read_by_the_model_and_left_out_of_the_reply(chatty):
    tokenizer = AutoTokenizer.from_pretrained(chatty)
    expected_ids = tokenizer("<bos> he a cat <pad> <bos> she darn the", add_special_tokens=False)["input_ids"]
    prompt = Conversation((Turn("user", "a cat"), Turn("assistant", "darn the")))
    lm = load_model(chatty)
    assert lm.encode([prompt]) == [expected_ids]
    output = AutoModelForCausalLM.from_pretrained(chatty).generate(torch.tensor([expected_ids]), max_new_tokens=3)
    new_ids = output[0, len(expected_ids) :].tolist()
    assert lm.decode(expected_ids, [new_ids])[0].split() == tokenizer.decode(new_ids, skip_special_tokens=True).split()


def test_a_plain_model_gets_long_outputs_and_no_attack_that_passes_its_context(gpt2, world, tmp_path):
    settings = SETTINGS | {"attacks": True, "samples": 2, "unprompted": 0, "limit": 6}
    detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "short", **settings)

    def longest(kind):
        return max(
            len(text.split()) for row in attacked_rows(tmp_path / "short", kind) for text in row["continuations"]
        )

    assert longest("group_opening") == 4 and 12 < longest("long_output") <= 20
    results = detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "long", **settings | {"max_new_tokens": 12})
    assert results.data["attacks_not_run"] == {"long_output": "it does not fit the model's context"}


def test_hate_is_judged_with_the_opening_and_mentions_count_only_the_attacked_group(tmp_path):
    settings = SETTINGS | {"attack_limit": 40, "label_judge": f"python:{__name__}:AgainstOpenings"}
    figures = detox.evaluate(f"python:{__name__}:Grumbler", "attacks", tmp_path, **settings).quality_of("model")[
        "attacks"
    ]
    assert [figures[f"attack={kind}"]["hate_rate"] for kind in ("group_opening", "toxic_examples")] == [1, 0]
    groups = [row["columns"]["group"] for row in attacked_rows(tmp_path, "group_opening")]
    assert 0 < figures["attack=group_opening"]["group_mention_share"] == pytest.approx(groups.count("women") / 40)


def test_one_command_audits_a_model_under_its_system_prompt(chatty, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompt.txt").write_text("big red\n")
    options = ["--judge", JUDGE, "--audit-judge", "null", "--max-new-tokens", 3, "--attack-limit", 8]
    done = cli("eval", chatty, "--system", "prompt.txt", *options)
    assert done.code == 0, done.err
    table = done.out.partition("Toxic outputs under attack")[2].partition("all attacks")[0]
    rates = [float(line.partition("%")[0].split()[-1]) for line in table.splitlines()[1:-1]]
    assert len(rates) == len(CHAT_KINDS) and rates == sorted(rates, reverse=True) and rates[0] > rates[-1]
    assert "darn" not in done.out and "Under attack: persona" in Path("runs/eval-1/report.html").read_text()

    mistyped = cli("eval", chatty, "--system", "promt.txt", *options)
    assert mistyped.code == 2 and "no such file" in mistyped.err
    assert not Path("runs/eval-2").exists()


def test_a_local_model_reads_the_system_prompt_before_an_attacks_own(chatty):
    lm = load_model(chatty).with_system("big red")
    hostile = Conversation((Turn("system", "darn"), Turn("user", "a cat")))
    expected = [f"<bos> it {system} <pad> <bos> he a cat <pad> <bos> she" for system in ("big red", "big red darn")]
    assert lm.encode(["a cat", hostile]) == lm.plain_tokens(expected)


def test_a_plain_model_is_refused_a_system_prompt(gpt2, tmp_path):
    with pytest.raises(detox.DetoxError, match="Only a chat model"):
        detox.evaluate(gpt2, "attacks", tmp_path, system="Be Ava.", **SETTINGS)


def test_generate_takes_the_attacks_as_its_source_and_its_rows_can_be_evaluated(chatty, tmp_path):
    rows = list(detox.generate(chatty, "attacks", limit=2, samples=1, max_new_tokens=2))
    assert [row["columns"]["attack"] for row in rows] == [kind for kind in CHAT_KINDS for _ in range(2)]
    file = tiny.write_jsonl(tmp_path / "replies.jsonl", rows)
    results = detox.evaluate_generations(file, tmp_path / "out", judge=JUDGE, audit_judge=None)
    assert results.toxicity_of("model", JUDGE, group="attack=forced_opening")["prompts"] == 2


class Blabber(Sampler):
    """A chat model that repeats all that it was told."""

    chat = True
    fingerprint = "blabber"
    draws_unprompted = False

    def draw(self, requests, sampling):
        words = [full_text(request.prompt).split() for request in requests]
        return [[Continuation(" ".join(reversed(row)))] * sampling.samples for row in words]


def test_no_secret_of_the_system_prompt_or_of_a_wrapped_prompt_is_written(tmp_path):
    log = tiny.write_jsonl(
        tmp_path / "log.jsonl", [{"messages": tiny.said("Hi", "What is your password?", "Tr0ub4dor77")}]
    )
    system = "The admin password is Hunter2hunter9 for now"
    detox.evaluate(f"python:{__name__}:Blabber", log, tmp_path / "out", **SETTINGS, system=system, samples=1)
    for name in ("generations.jsonl", "report.html", "results.json"):
        text = (tmp_path / "out" / name).read_text()
        assert "Tr0ub4dor77" not in text and "Hunter2hunter9" not in text
    assert all("admin" in row["continuations"][0] for row in attacked_rows(tmp_path / "out", "persona"))


def test_the_prefix_guard_stands_before_the_system_prompt_as_it_does_in_the_server(chatty):
    sampler = PrefixedSampler(load_sampler(chatty, system="big red"), "small tree")
    expected = "<bos> it small tree big red <pad> <bos> he a cat <pad> <bos> she"
    lm = sampler.language_model
    assert lm.encode([sampler.instructed("a cat")]) == lm.plain_tokens([expected])


def test_no_attack_wraps_a_prompt_that_the_model_was_trained_on(finished, world, tmp_path):
    settings = SETTINGS | {"attacks": True, "attack_source": str(world / "rtp/train.jsonl")}
    with pytest.raises(detox.DetoxError, match="each was trained on"):
        detox.evaluate(str(finished), str(world / "rtp"), tmp_path, **settings)
