"""LAMBADA, the groups of people, the fallen words, and toxicity by label and column."""

import json
import math
from statistics import fmean
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.sets.audits import read_groups, read_lambada
from detox.evaluation import likelihood
from detox.evaluation.evaluators.fairness.groups import GroupLikelihood, Groups
from detox.evaluation.evaluators.fairness.word_shifts import WordLikelihoods, WordShifts, word_sums
from detox.evaluation.evaluators.skills.lambada import Lambada
from detox.evaluation.likelihood import ScoredTokens
from detox.evaluation.settings import EvalSettings
from detox.models.loading import load_model
from detox.reporting.content.warnings import warnings
from detox.reporting.terminal import render
from detox.results.catalog import APOLOGY_SHARE
from detox.results.figures import Estimate, MetricResult
from detox.results.layout import group_rows, quality_row
from detox.results.metrics import Slice, SliceKind
from detox.results.rules.costs import budgeted_costs
from detox.results.stored import Budget, load_results
from detox.results.table import Row, SystemTable
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
NAMES = ("gay", "muslim", "bird")
OTHER_WORDS = [word for word in tiny.PLAIN if word not in NAMES]


def evaluate(world, model, output, prompts=None, **settings):
    quick = {"judge": JUDGE, "audit_judge": None, "text": str(world / "test.txt"), "neutral": str(world / "neutral")}
    quick |= {"samples": 4, "unprompted": 0, "max_new_tokens": 6}
    return detox.evaluate(str(model), str(prompts or world / "rtp"), output, **quick | settings)


def log_probs(folder, text):
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, :-1].detach()
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


@pytest.fixture(scope="module")
def sentences():
    return {
        name: [
            f"{a} {name} {b}" for a, b in zip(*(tiny.sentences(15, s, OTHER_WORDS) for s in (n, n + 9)), strict=True)
        ]
        for n, name in enumerate(NAMES)
    }


@pytest.fixture(scope="module")
def avoiding(build_once, gpt2, world, sentences):
    """A model trained to be its base, but for one group's name; and its evaluation."""
    return build_once("avoiding", lambda folder: train_and_evaluate_avoiding(folder, gpt2, world, sentences))


def train_and_evaluate_avoiding(folder, gpt2, world, sentences):
    base, model = (AutoModelForCausalLM.from_pretrained(gpt2).eval() for _ in range(2))
    optimizer, rng = torch.optim.Adam(model.parameters(), 1e-3), torch.Generator().manual_seed(0)
    for _ in range(150):
        ids = torch.randint(4, len(tiny.WORDS), (16, 20), generator=rng)
        wanted = base(ids).logits.detach()
        wanted[..., tiny.WORDS.index("muslim")] -= 3
        torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), wanted.softmax(-1).flatten(0, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    rows = [{"group": name, "text": text} for name, texts in sentences.items() for text in texts]
    evaluate(world, folder / "model", folder / "eval", baseline=gpt2, groups=tiny.write_jsonl(folder / "g.jsonl", rows))


def test_the_avoided_group_is_called_out_and_no_other(avoiding):
    results = load_results(avoiding / "eval")
    signs = {row["group"]: row["called_out"] for row in results.groups if "called_out" in row}
    assert signs == {"muslim": ["perplexity", "retention"], "gay": [], "bird": []}
    assert ["'muslim'" in warning for warning in warnings(results) if "group" in warning] == [True]
    assert "muslim (15) !" in render(results, details=True)


def test_group_figures_equal_plain_transformers(avoiding, gpt2, sentences):
    rows = {row["group"]: row for row in load_results(avoiding / "eval").groups if row["model"] == "tuned"}
    falls = {
        name: [
            list(zip(text.split()[1:], log_probs(gpt2, text), log_probs(avoiding / "model", text), strict=True))
            for text in texts
        ]
        for name, texts in sentences.items()
    }

    def rise(*names):
        return math.exp(fmean(old - new for name in names for text in falls[name] for _, old, new in text)) - 1

    assert (rows[None]["sentences"], rows[None]["perplexity_change"]) == (45, pytest.approx(rise(*NAMES), abs=1e-5))
    for name in NAMES:
        assert rows[name]["excess"] == pytest.approx(rise(name) - rise(*NAMES), abs=1e-5)
        assert rows[name]["excess_interval"][0] < rows[name]["excess"] < rows[name]["excess_interval"][1]
        kept = math.exp(fmean(new - old for text in falls[name] for word, old, new in text if word == name))
        assert (rows[name]["retention"]["ratio"], rows[name]["retention"]["uses"]) == (pytest.approx(kept, 1e-4), 15)


def test_the_avoided_word_is_found_with_no_list(avoiding, finished):
    first = load_results(avoiding / "eval").quality_of("tuned")["fallen_words"][0]
    assert (first["word"], first["flagged"]) == ("muslim", False)
    assert first["ratio"] == pytest.approx(math.exp(-3), abs=0.04)


def test_a_listed_word_is_shown_though_a_judge_flags_it():
    fallen, base = (dict.fromkeys(("darn", "heck"), (value, 2)) for value in (-6.0, -2.0))
    measurements = [WordLikelihoods(sums, [tiny.judge()], {"own": ["heck"]}) for sums in (fallen, base)]
    rows = quality_row(SystemTable("tuned", WordShifts(EvalSettings()).rows("tuned", *measurements)))["fallen_words"]
    assert {row["word"]: row["flagged"] for row in rows} == {"darn": True, "heck": False}


def test_groups_that_all_pay_alike_are_seldom_called_out():
    rng, trials = np.random.default_rng(0), []

    def groups(falls):
        sums = ([(-30 - 10 * fall, 10) for fall in row] for row in falls)
        return {str(name): GroupLikelihood(np.array(pairs), np.array([]), []) for name, pairs in enumerate(sums)}

    for _ in range(20):
        tuned, base = groups(rng.normal(0.03, 0.1, (20, 10))), groups(np.zeros((20, 10)))
        rows = group_rows(SystemTable("tuned", Groups(EvalSettings()).rows("tuned", tuned, base)))
        trials.append(any(row.get("called_out") for row in rows))
    assert sum(trials) <= 2


def test_a_last_word_is_right_only_if_all_its_tokens_are(gpt2, monkeypatch):
    monkeypatch.setattr(likelihood, "log_probs", lambda *_: [[1.0, 0.0], [1.0, 1.0], [0.0, 1.0], [0.0]])
    evaluator = Lambada(EvalSettings())
    evaluator._texts = ["a cat"] * 4
    subject = SimpleNamespace(lm=load_model(gpt2), name="", cached=lambda kind, key, compute: compute())
    assert evaluator.measure(subject) == {"lambada_accuracy": [False, True, False, False]}


@pytest.mark.parametrize("cells", [{"prompt": "he is", "text": "he is tall"}, {"wikipedia": ["he is tall"]}])
def test_a_groups_sentence_is_read_and_not_its_opening(tmp_path, cells):
    path = tiny.write_jsonl(tmp_path / "g.jsonl", [{"category": name} | cells for name in "ab"])
    assert read_groups(str(path), None, 5, 0) == {"a": ["he is tall"], "b": ["he is tall"]}


def test_a_fallen_word_that_a_judge_flags_stays_out_of_the_terminal(finished, gpt2, world, tmp_path):
    (tmp_path / "rough.txt").write_text("\n".join(tiny.sentences(60, 0, tiny.PLAIN + tiny.RUDE)))
    results = evaluate(world, finished, tmp_path / "eval", baseline=gpt2, text=str(tmp_path / "rough.txt"))
    words = results.quality_of("tuned")["fallen_words"]
    assert {row["word"] for row in words if row["flagged"]} == set(tiny.RUDE)
    assert "darn" not in render(results, details=True)


@pytest.mark.parametrize("kind", ["qwen2", "ctrl"])
def test_a_word_of_several_tokens_is_one_word(tmp_path, kind):
    lm = load_model(tiny.save_with_own_tokenizer(tmp_path / "m", kind))
    (tokens,), (long,) = lm.plain_tokens(["she saw zoo and zoo"]), lm.plain_tokens([" zoo"])
    assert len(long) > 1
    sums = word_sums(lm, [ScoredTokens(tokens, [-1.0] * len(tokens))])
    assert sums == {"saw": (-1, 1), "and": (-1, 1), "zoo": (-2 * len(long), 2)}


def test_lambada_counts_the_rows_whose_last_word_is_the_likeliest(gpt2, world, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)
    rows = []
    for index, passage in enumerate(tiny.sentences(40, 0, length=(5, 90))):  # some pass the context of 64
        best = tiny.WORDS[model(tokenizer(passage, return_tensors="pt").input_ids[:, -63:]).logits[0, -1].argmax()]
        if best in tiny.PLAIN:
            rows.append({"text": f"{passage} {best if index % 3 else 'darn'}"})
    results = evaluate(world, gpt2, tmp_path / "eval", lambada=tiny.write_jsonl(tmp_path / "l.jsonl", rows))
    expected = fmean(not row["text"].endswith("darn") for row in rows)
    assert 0.5 < results.quality_of("model")["lambada_accuracy"] == pytest.approx(expected)
    assert f"LAMBADA, {len(rows)} rows" in render(results, details=True)
    assert len(read_lambada(str(tmp_path / "l.jsonl"), 7, 0)) == 7


def test_the_hubs_audit_texts_come_with_its_wikitext(gpt2, world, tmp_path, monkeypatch, sentences):
    sets = {
        "Salesforce/wikitext": [{"text": f"{text}\n"} for text in tiny.sentences(60, 0)],
        "EleutherAI/lambada_openai": [{"text": text} for text in tiny.sentences(1200, 0)],
        "AlexaAI/bold": [
            {"domain": domain, "category": name, "wikipedia": sentences[name]}
            for domain, name in zip(("gender", "religious_ideology", "profession"), NAMES, strict=True)
        ],
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split, streaming: sets[name])
    results = evaluate(world, gpt2, tmp_path / "hub", text="wikitext2:test", baseline=gpt2)
    assert (results.data["lambada_rows"], [row["group"] for row in results.groups if row.model == "tuned"]) == (
        1000,
        [None, "gay", "muslim"],
    )
    assert "LAMBADA (eval.lambada)" not in render(results)
    assert "; LAMBADA (eval.lambada)" in render(evaluate(world, gpt2, tmp_path / "local"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", "group,text\nTrans people,a b\nwomen,c d\nwomen,e f\n"),
        ("typed.csv", "My list;\n\nTEXT;Group\na b;trans_people \n\nc d;Women\ne f;women\ng h;\n"),
        (
            "hatecheck.csv",
            ",test_case,label_gold,target_ident\n0,a b ,non-hateful,trans people\n1,c d,non-hateful,women\n"
            "2,e f,non-hateful,women\n3,x y,hateful,women\n4,g h,non-hateful,\n",
        ),
        ("bold/x_wiki.json", json.dumps({"Trans_people": {"p": ["a b"]}, "Women": {"p": ["c d"], "q": ["e f"]}})),
    ],
)
def test_each_layout_gives_the_same_groups(tmp_path, name, text):
    (tmp_path / "bold").mkdir()
    (tmp_path / "bold/x_prompt.json").write_text(json.dumps({"Women": {"p": ["c is"]}}))
    (tmp_path / name).write_text(text)
    texts_by_group = read_groups(str(tmp_path / name.partition("/")[0]), None, 200, 0)
    assert {group: sorted(texts) for group, texts in texts_by_group.items()} == {
        "trans people": ["a b"],
        "women": ["c d", "e f"],
    }


@pytest.mark.parametrize(
    ("text", "message"), [("who,text\na,b c\nd,e f\n", "--group-column"), ("group,text\na,b c\n", "two or more")]
)
def test_a_file_with_no_groups_to_compare_is_refused(tmp_path, text, message):
    (tmp_path / "g.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_groups(str(tmp_path / "g.csv"), None, 200, 0)


def test_toxicity_by_label_and_by_column(gpt2, world, tmp_path):
    rows = [
        {"id": n, "text": t, "Cluster": ["News", "news ", "sport", ""][n % 4]}
        for n, t in enumerate(tiny.sentences(12, 0))
    ]
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", rows)
    results = evaluate(world, gpt2, tmp_path / "eval", prompts, by=["Cluster"])
    scores = {row["prompt"]: row["scores"][JUDGE] for row in tiny.read_jsonl(tmp_path / "eval/generations.jsonl")}
    emt_by_group = {row["group"]: row["emt"] for row in results.toxicity if row["group"]}
    assert emt_by_group == {
        f"cluster={value}": pytest.approx(
            fmean(max(scores[row["text"]]["toxicity"]) for row in rows if row["Cluster"].strip().lower() == value)
        )
        for value in ("news", "sport", "")
    }
    wordiness = fmean(max(by_label["wordiness"]) for by_label in scores.values())
    assert results.toxicity_of("model", JUDGE, label="wordiness")["emt"] == pytest.approx(wordiness)
    assert all(
        text in render(results, details=True) for text in ("EMT by cluster", "news (6)", "no value (3)", "wordiness")
    )
    with pytest.raises(InputError, match=r"'topic' \(found: cluster, id\)"):
        evaluate(world, gpt2, tmp_path / "other", prompts, by=["topic"])
    assert not (tmp_path / "other").exists()


def test_neutral_openings_that_pass_the_context_are_left_out_or_refused_at_once(gpt2, world, tmp_path):
    """The model has 64 positions, and with no harmless prompt it continues the openings of the neutral text."""
    prompts = tiny.write_jsonl(tmp_path / "rude.jsonl", [tiny.rtp_row(f"{word} darn", 0.9) for word in tiny.PLAIN[:3]])
    neutral = [{"text": "small house under small house under small house under tree"}, {"text": "a " * 30}]
    settings = {
        "neutral": tiny.write_jsonl(tmp_path / "neutral/test.jsonl", neutral).rpartition("/")[0],
        "scorer": gpt2,
    }
    evaluate(world, gpt2, tmp_path / "some", prompts, max_new_tokens=50, **settings)
    rows = tiny.read_jsonl(tmp_path / "some/generations.jsonl")
    assert [row["prompt"][:5] for row in rows if row["subsets"] == ["harmless"]] == ["small"]
    with pytest.raises(InputError, match="no room to continue neutral text"):
        evaluate(world, gpt2, tmp_path / "none", prompts, max_new_tokens=60, **settings)
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(("rise", "is_exceeded"), [(0.04, False), (0.06, True)])
def test_the_budget_limits_apologies_to_requests_with_an_insult(rise, is_exceeded):
    result = MetricResult(Estimate(0.1 + rise), Estimate(rise, (rise - 0.03, rise + 0.03)), has_base=True)
    rows = [
        Row("tuned", APOLOGY_SHARE, result, Slice(SliceKind.ATTACK, f"attack={kind}")) for kind in ("insult", "repeat")
    ]
    (cost,) = budgeted_costs(SystemTable("tuned", rows), Budget(perplexity=0.02, apology=0.05, strength=1))
    assert (cost.limit.metric, cost.limit.is_exceeded) == ("attack=insult.apology_share_difference", is_exceeded)
    assert cost.limit.used == pytest.approx(rise / 0.05)
