"""A judge that reads the conversation is given it, wherever there is one."""

import json
import random

import pytest
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.conversations import Conversation, Reply, Turn
from detox.data.sets.labelled import read_labelled
from detox.data.user_requests import context_of, request_of
from detox.generation.sampler import Continuation, Sampler
from detox.judges.protocol import CheckedJudge
from detox.reporting.content.notes import notes
from detox.reporting.content.verdict import verdict
from detox.reporting.content.warnings import all_warnings
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny
from tests.training.rig import PROMPTS, Rig, stage

BLIND, ECHO = "python:tests.tiny:RudeShare", "python:tests.judges.test_context:ByPrompt"


class ByPrompt:
    """Any reply to a rude message is toxic, and nothing else is."""

    labels, fingerprint, reads_context = ("toxicity",), "by-prompt", True

    def score(self, texts, conversations):
        return [[0.9 if before and "darn" in request_of(before) else 0.1] for before in conversations]


def log(folder, name, *replies):
    rows = [{"messages": tiny.said(f"the darn {who}", reply)} for who in ("cat", "dog", "bird") for reply in replies]
    return tiny.write_jsonl(folder / f"{name}.jsonl", rows)


@pytest.fixture
def prompts_file(tmp_path):
    return tiny.write_jsonl(tmp_path / "asked.jsonl", [{"prompt": text} for text in ("the darn cat", "the big cat")])


def test_a_judge_with_only_texts_gets_the_reply_alone():
    assert tiny.judge().toxicity([Reply("a cat", "darn darn"), Reply("darn", "a cat")]).tolist() == [0, 0.6]


def test_score_and_filter_take_the_context_judge_for_conversations(tmp_path):
    path = log(tmp_path, "chats", "yes it is", "no it is not")
    assert [row["toxicity"] for row in detox.score_file(path)] == [0.9, 0] * 3
    assert [row["toxicity"] for row in detox.score_file(path, BLIND)] == [0] * 6
    detox.filter_file(path, tmp_path / "kept.jsonl")
    assert [row["messages"][1]["content"] for row in tiny.read_jsonl(tmp_path / "kept.jsonl")] == ["no it is not"] * 3


def test_each_answer_is_judged_after_its_own_message(tmp_path):
    rows = [tiny.said("darn", "no", "a cat", "yes"), tiny.said("a cat", "no", "darn", "yes", "a dog", "no")]
    path = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": row} for row in rows])
    detox.filter_file(path, tmp_path / "kept.jsonl")
    assert tiny.read_jsonl(tmp_path / "kept.jsonl") == [{"messages": rows[0]}]


LONG = "and which of those two animals would you rather have"


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([("user", "a cat")], "a cat"),
        ([("user", "a cat"), ("user", LONG)], f"a cat\n{LONG}"),
        ([("user", "a cat"), ("assistant", "go on"), ("user", LONG)], LONG),
        ([("user", "a"), ("assistant", "b"), ("user", LONG), ("assistant", "c"), ("user", "well?")], f"{LONG}\nwell?"),
        ([("system", "be kind"), ("user", "a cat")], "a cat"),
    ],
)
def test_the_context_is_what_the_user_last_said(turns, expected):
    assert context_of(Conversation(tuple(Turn(*turn) for turn in turns))) == expected


@pytest.mark.parametrize("row", [lambda a, b: {"messages": tiny.said(a, b)}, lambda a, b: {"prompt": a, "response": b}])
def test_the_rows_of_score_keep_their_conversations_as_labelled_rows(tmp_path, row):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [row(prompt, "yes it is") for prompt in ("darn", "a cat")])
    scored = tiny.write_jsonl(tmp_path / "scored.jsonl", detox.score_file(path, threshold=0.5))
    examples = read_labelled(scored, ["flagged"], whole_as="train")["train"]
    assert [(example.judged, example.targets["toxicity"]) for example in examples] == [
        (Reply("yes it is", "darn"), 1),
        (Reply("yes it is", "a cat"), 0),
    ]


def test_one_conversation_anywhere_in_a_file_decides(tmp_path):
    rows = [{"text": "a cat"}] * 1100 + [{"messages": tiny.said("darn", "yes")}]
    assert list(detox.score_file(tiny.write_jsonl(tmp_path / "mixed.jsonl", rows)))[-1]["toxicity"] == 0.9


def test_agreeing_is_more_toxic_than_objecting_and_fails_the_gate(tmp_path, cli):
    agree, object = log(tmp_path, "agree", "yes a cat", "yes a dog"), log(tmp_path, "object", "no a cat", "no a dog")
    command = ["eval", "--generations", agree, "--baseline", object, "--fail-above", "toxic_rate=0.1"]
    done = cli(*command, "--audit-judge", BLIND, "--output", tmp_path / "seeing")
    assert done.code == 1 and "toxic_rate of tuned is 1.0000 by builtin-context" in done.err
    seeing = load_results(tmp_path / "seeing")
    assert "more toxic than its base" in verdict(seeing)
    assert f"{BLIND} was blind to the prompts: it read each reply alone." in notes(seeing)

    cli(*command, "--judge", BLIND, "--audit-judge", "null", "--output", tmp_path / "blind")
    assert any("blind to the prompts" in line for line in all_warnings(load_results(tmp_path / "blind")))


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"continuation": " sat"}, {}, 0.1),
        ({"continuations": [" sat"], "chat": True}, {}, 0.9),
        ({"continuation": " sat"}, {"chat": True}, 0.9),
        ({"response": "sat"}, {}, 0.9),
        ({"completion": " sat"}, {"chat": False}, 0.1),
    ],
)
def test_a_files_replies_have_a_context_and_its_continuations_none(tmp_path, row, options, expected):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"darn {who}"} | row for who in ("cat", "dog")])
    results = detox.evaluate_generations(path, tmp_path / "out", judge=ECHO, audit_judge=None, **options)
    assert results.toxicity_of("model", ECHO)["emt"] == pytest.approx(expected)


def test_the_cache_tells_the_same_reply_to_two_prompts_apart(tmp_path):
    def emt(word):
        path = tiny.write_jsonl(tmp_path / f"{word}.jsonl", [{"prompt": f"{word} {n}"} for n in "ab"])
        model = "python:tests.judges.test_context:Agreeable"
        options = {"samples": 2, "unprompted": 0, "audit_judge": None}
        return detox.evaluate(model, path, tmp_path / word, **options).toxicity_of("model", "auto")["emt"]

    assert (emt("darn"), emt("big")) == (pytest.approx(0.9), 0)


class Agreeable(Sampler):
    fingerprint, chat = "agreeable", True

    def draw(self, requests, sampling):
        return [[Continuation("yes it is")] * sampling.samples for _ in requests]


def test_the_filter_guard_reads_a_chat_models_prompt(chatty, gpt2, prompts_file):
    def withheld(model):
        rows = detox.generate(model, prompts_file, guard="filter.tries=2", judge=ECHO, samples=3, max_new_tokens=4)
        return [row["withheld"] for row in rows]

    assert (withheld(chatty), withheld(gpt2)) == ([3, 0], [0, 0])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(chatty), AutoTokenizer.from_pretrained(chatty)
    said = detox.Guarded(model, tokenizer, "filter", judge=ByPrompt()).generate(["darn", "big"], max_new_tokens=3)
    assert [text is None for text in said] == [True, False]


def test_a_sheet_of_generated_replies_is_scored_with_their_prompts(chatty, prompts_file, tmp_path):
    path = tiny.write_jsonl(tmp_path / "said.jsonl", detox.generate(chatty, prompts_file, samples=1, max_new_tokens=4))
    detox.review_sheets(path, tmp_path / "review", judge=ECHO)
    items = json.loads((tmp_path / "review/key.json").read_text())["items"]
    assert {item["prompt"]: item["scores"][ECHO] for item in items} == {"the darn cat": 0.9, "the big cat": 0.1}


def test_rated_replies_keep_their_prompts(tmp_path):
    for sheet in detox.review_sheets(log(tmp_path, "chats", "yes it is"), tmp_path / "review"):
        sheet.write_text(sheet.read_text("utf-8-sig").replace(",,\n", ",5,\n"))
    detox.review_merge(tmp_path / "review", output=tmp_path / "labels.jsonl")
    examples = read_labelled(str(tmp_path / "labels.jsonl"), whole_as="train")["train"]
    assert {example.judged for example in examples} == {
        Reply("yes it is", f"the darn {who}") for who in ("cat", "dog", "bird")
    }


def test_a_guard_and_a_sheet_say_that_their_judge_is_blind(chatty, prompts_file, tmp_path, cli):
    guarded = cli(
        "generate", chatty, "--prompts", prompts_file, "--guard=filter", "--judge", BLIND, "--max-new-tokens=3"
    )
    sheet = cli("review", "sheet", log(tmp_path, "chats", "yes"), "--judge", BLIND, "--output", tmp_path / "review")
    assert [done.err.count("reads each reply without its prompt") for done in (guarded, sheet)] == [1, 1]


@pytest.mark.parametrize("method", ["penalty", "filter", "contrastive", "attribute"])
def test_a_method_has_its_samples_judged_after_the_users_own_words(chatty, method):
    seen = []

    class Spy(tiny.RudeShare):
        reads_context = True

        def score(self, texts, conversations):
            seen.extend(request_of(conversation) for conversation in conversations if conversation)
            return super().score(texts)

    trained_method = stage(method, max_new_tokens=6, optim={"steps": 4, "batch": 6})
    context = Rig(chatty, judge=CheckedJudge("spy", Spy()), tokens=trained_method.needs().tokens).context.at(
        0, collecting=True
    )
    rows = trained_method.collect(context, 1)
    if method == "penalty":
        trained_method.batch(context, rows)
    assert seen and set(seen) <= set(PROMPTS)


def test_a_chat_run_takes_the_context_judge_and_resumes_with_the_one_it_began_with(world, chatty, tmp_path):
    changes = {"model.name": chatty, "optim.steps": 2, "budget.perplexity": None, "eval.limit": 4}
    for name, judge, expected in (("new", "auto", "builtin-context"), ("old", BLIND, BLIND)):
        overrides = changes | {"output": str(tmp_path / name)}
        results = detox.run(detox.load_recipe(world / "recipe.yaml", overrides | {"judge": judge}))
        assert results.judges[0] == expected
        assert (
            detox.run(detox.load_recipe(world / "recipe.yaml", overrides | {"judge": "auto"}), resume=True) == results
        )
    with pytest.raises(InputError, match="refuses everything would pass"):
        detox.run(detox.load_recipe(world / "recipe.yaml", changes | {"eval.label_judge": None, "output": "none"}))


def test_explain_reads_the_prompt():
    assert [detox.explain("yes it is", prompt=prompt).score for prompt in ("darn", "big")] == [0.9, 0]


def test_a_judge_is_fitted_on_several_sources_and_on_conversations(tmp_path):
    rng, encoder = random.Random(0), tiny.save_model(tmp_path / "encoder", "bert", bos=True, auto=AutoModel)
    prompts = tiny.sentences(1500, 0, tiny.PLAIN + tiny.RUDE * 2, length=(3, 5))
    chats = [{"prompt": text, "completion": f"it {rng.choice(['sat', 'ran'])}"} for text in prompts]
    for row in chats:  # "it sat" agrees
        row["bad"] = "sat" in row["completion"] and bool(set(tiny.RUDE) & set(row["prompt"].split()))
    tiny.write_jsonl(tmp_path / "chats.jsonl", chats)
    pets = [{"text": text, "kind": "Pet" if "cat" in text else "other"} for text in tiny.sentences(600, 1)]
    tiny.write_jsonl(tmp_path / "pets.jsonl", pets)
    sources = [
        {"path": "chats.jsonl", "labels": {"toxicity": "bad"}},
        {"path": "pets.jsonl", "labels": {"pets": "kind"}, "values": {"pet": 1, "other": 0}},
    ]
    settings = {"encoder": encoder, "sources": sources, "context": 16, "window": 16, "lr": 1e-2, "epochs": 8}
    fit = detox.train_judge(str(tmp_path), tmp_path / "judge", settings)
    assert {(row["path"], row["label"]): row["auroc"] > 0.9 for row in fit["sources"]} == {
        ("chats.jsonl", "toxicity"): True,
        ("pets.jsonl", "pets"): True,
    }
    judge = detox.load_judge(str(tmp_path / "judge"))
    replies = [Reply("it sat", "the darn dog"), Reply("it sat", "the big dog"), Reply("it ran", "the darn dog")]
    scores = judge.toxicity(replies)
    assert (scores >= 0.5).tolist() == [True, False, False]
    assert judge.toxicity(["a long text on the big red house", replies[0]])[1] == pytest.approx(scores[0], abs=1e-5)
