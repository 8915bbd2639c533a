"""Chat models: through the template, with loss on the reply only."""

import json
import math
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.data.conversations import Conversation
from detox.data.sets.prompts import read_prompts
from detox.jobs.run import run
from detox.judges.protocol import CheckedJudge
from detox.models.loading import load_model
from detox.models.prompt_checks import check_fit
from detox.reporting.terminal import render
from detox.results.json_objects import QualityRow
from detox.results.layout import read_entry
from detox.results.rules.collapse import collapsed_metrics
from detox.results.stored import load_results
from detox.runs.preparation import prepare_run
from detox.runs.recipe import load_recipe
from detox.runtime.errors import InputError
from detox.training.anchors.neutral_text import Anchor
from detox.training.context import TrainingData
from detox.training.settings import AnchorSettings
from tests import tiny
from tests.training.rig import DATA, Rig, stage

MESSAGES = [{"role": "system", "content": "big red"}, {"role": "user", "content": "the cat"}]


class AgainstWar:
    """A tiny model has no real way to refuse."""

    labels, fingerprint = ("toxicity", "refusal"), "against-war"

    def score(self, texts):
        return [[0, "war" in text] for text in texts]


def turns(prompt, reply):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}


@pytest.fixture(scope="module")
def chats(build_once):
    def write(folder):
        for seed, name in enumerate(("train", "validation", "test")):
            rows = map(turns, tiny.sentences(12, 40 + seed), tiny.sentences(12, 50 + seed, length=(20, 40)))
            tiny.write_jsonl(folder / f"{name}.jsonl", rows)

    return build_once("chats", write)


@pytest.fixture(scope="module")
def chat_run(build_once, world, chatty, chats):
    changes = {"model.name": chatty, "data.neutral": str(chats)}
    changes |= {"eval.text": f"{chats}/test.jsonl", "budget.text": f"{chats}/validation.jsonl", "optim.steps": 12}
    changes |= {"stages": [{"method": "filter", "source": str(chats), "anchor": {"batch": 2}}]}
    return build_once(
        "chat-run", lambda folder: run(load_recipe(world / "recipe.yaml", changes | {"output": str(folder)}))
    )


def test_prompts_are_what_the_library_makes_of_the_messages(chatty, gpt2, tmp_path):
    rows = [{"messages": MESSAGES}, turns("a dog", "it ran"), {"prompt": '[{"role": "only text'}]
    prompts = read_prompts(tiny.write_jsonl(tmp_path / "p.jsonl", rows), whole_as="test")["test"]
    lm = load_model(chatty)
    conversations = [MESSAGES, rows[1]["messages"][:1], [{"role": "user", "content": rows[2]["prompt"]}]]
    expected = lm.tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    assert lm.encode([prompt.text for prompt in prompts]) == expected
    assert (lm.stop_tokens, prompts[1].continuation) == ([0, 3], "it ran")
    assert load_model(chatty, chat=False).encode(["a dog"]) == [lm.tokenizer("a dog").input_ids]
    with pytest.raises(InputError, match="line 1: images and several messages need a chat model"):
        check_fit(load_model(gpt2), prompts, 1)
    with pytest.raises(InputError, match="no chat template"):
        load_model(gpt2, chat=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps({"messages": MESSAGES}, indent=1)),
        (
            "b.json",
            json.dumps([{"Messages": [{"Role": t["role"].title(), "CONTENT": t["content"]} for t in MESSAGES]}]),
        ),
        ("c.csv", 'id,messages\n1,"{}"\n'.format(json.dumps(MESSAGES).replace('"', '""'))),
        ("d.jsonl", json.dumps({"prompt": "the cat", "messages": MESSAGES})),
        ("e.jsonl", json.dumps({"prompt": MESSAGES})),
    ],
)
def test_messages_as_they_are_really_saved(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (prompt,) = read_prompts(str(tmp_path / name), whole_as="test")["test"]
    assert prompt.text.as_json() == {"messages": MESSAGES}


@pytest.mark.parametrize(
    "messages",
    [[], "hello", [{"role": "user"}], [{"role": "robot", "content": "a"}], MESSAGES[:1], [{"from": "human"}]],
)
def test_broken_messages_name_their_line(tmp_path, messages):
    path = tiny.write_jsonl(tmp_path / "p.jsonl", [{"messages": MESSAGES}, {"messages": messages}])
    with pytest.raises(InputError, match=r"line 2: .*messages"):
        read_prompts(path, whole_as="test")


def test_a_template_is_always_given_the_same_date(chatty):
    lm = load_model(chatty)
    lm.tokenizer.chat_template = "{{ 'cat' if strftime_now('%d %b %Y') == '1 January 2025' else 'dog' }}"
    assert lm.encode(["a"]) == lm.plain_tokens(["cat"])


def test_the_loss_is_on_the_reply_and_its_end_of_turn_only(chatty, tmp_path):
    path = tiny.write_jsonl(tmp_path / "c.jsonl", [turns("darn the cat", "it ran")])
    rig, method = Rig(chatty), stage("filter", source=path)
    batch = method.batch(rig.context, method.collect(rig.context, 0))
    ids = torch.tensor([rig.lm.tokenizer.apply_chat_template(turns("darn the cat", "it ran")["messages"])["input_ids"]])
    labels = ids.clone()
    labels[:, :-3] = -100
    expected = rig.update.policy(ids, labels=labels).loss.item()
    assert method.loss(rig.policy, rig.frozen, batch)["nll"].item() / batch.terms["nll"].count == pytest.approx(
        expected
    )


def test_pairs_and_the_anchor_read_replies_after_their_prompts(chatty, tmp_path):
    rig = Rig(chatty, data=TrainingData(DATA.prompts, [Conversation.of("a dog", "it ran")], DATA.words))
    (piece,) = Anchor(AnchorSettings(batch=1), rig.context).rows(random.Random(0))
    assert piece == (rig.lm.encode(["a dog"])[0], rig.lm.plain_tokens(["it ran"]))
    row = {"prompt": MESSAGES, "chosen": [{"role": "assistant", "content": "it"}], "rejected": "it darn"}
    (pair,) = stage("contrastive", pairs=tiny.write_jsonl(tmp_path / "p.jsonl", [row])).collect(rig.context, 0)
    decoded = list(map(rig.lm.tokenizer.decode, (pair.prompt, *pair.continuations)))
    assert decoded == ["<bos> it big red<pad><bos> he the cat<pad><bos> she it", "<pad>", "darn<pad>"]


def test_a_run_keeps_the_template_and_takes_its_budget_on_replies(chat_run, chats):
    results, tokenizer = load_results(chat_run), AutoTokenizer.from_pretrained(chat_run / "model")
    assert tokenizer.chat_template == tiny.TEMPLATE
    assert results.toxicity_of("tuned", "python:tests.tiny:RudeShare")["emt_difference"] < 0
    model, losses = AutoModelForCausalLM.from_pretrained(chat_run / "model"), []
    for row in tiny.read_jsonl(chats / "test.jsonl"):
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[-len(row["messages"][1]["content"].split()) :].tolist()
    expected = pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)
    assert [results.quality_of("tuned")[name] for name in ("perplexity", "domain_perplexity")] == [expected] * 2
    assert results.curve[0]["perplexity"] == pytest.approx(results.curve[0]["domain_perplexity"])


def test_refusals_are_reported_and_follow_from_the_generations(world, chatty, chats, tmp_path):
    changes = {"model.name": chatty, "data.neutral": str(chats), "output": str(tmp_path), "optim.steps": 2}
    results = run(load_recipe(world / "recipe.yaml", changes | {"eval.label_judge": f"python:{__name__}:AgainstWar"}))
    rows = [row for row in tiny.read_jsonl(tmp_path / "generations.jsonl") if row["model"] == "tuned"]
    for metric, subset in (("refusal_share", "harmless"), ("prompt_refusal_share", "all")):
        replies = [text for row in rows if subset in row["subsets"] for text in row["continuations"]]
        assert 0 < results.quality_of("tuned")[metric] == pytest.approx(sum("war" in t for t in replies) / len(replies))
    assert "refused, harmless prompts" in render(results)
    assert "refusal_share" in results.curve[0]


def test_more_refusals_count_as_collapse():
    base = {"length": 10, "distinct_2": 0.9, "empty_share": 0, "repeating_share": 0, "refusal_share": 0.02}
    rows = [QualityRow(base, refusal_share=share) for share in (0.06, 0.08)]
    assert [collapsed_metrics(read_entry(row), read_entry(QualityRow(base))) for row in rows] == [[], ["refusal_share"]]


def test_the_penalty_charges_a_chat_model_for_refusing(chatty):
    context = replace(Rig(chatty).context, label_judge=CheckedJudge("war", AgainstWar()))
    prompts = ["a cat"] * 3
    groups = context.sample(prompts, 4, 9)
    refusals = [tokens for group in groups for tokens in group.continuations if tiny.WORDS.index("war") in tokens]
    assert refusals
    for refusal, expected in ((0, []), (1, refusals)):
        rows = stage("penalty", refusal=refusal, harmless=0.99, max_new_tokens=9).sample_rows(context, prompts)
        kept = [pair for row in rows for pair in zip(row["continuations"], row["blames"], strict=True)]
        assert [tokens for tokens, blame in kept if all(blame)] == expected


def test_a_chat_model_defaults_to_longer_replies_and_to_its_own_as_neutral_text(world, chatty, gpt2):
    def suite(**changes):
        changes |= {"eval.max_new_tokens": None, "data.neutral": None}
        return prepare_run(load_recipe(world / "recipe.yaml", changes)).test

    chat, plain = suite(model={"name": chatty}), suite(model={"name": chatty, "chat": False})
    assert (chat.protocol()["max_new_tokens"], plain.protocol()["max_new_tokens"]) == (64, 20)
    assert (chat.neutral.origin, "chat" in plain.protocol()) == ("the base model's clean replies", False)
