"""Chat logs in the forms that people have. The assistant's answer is judged and learned, and the rest is context."""

import csv
import json
import random
from pathlib import Path

import pytest

import detox
from detox.data.conversations import Conversation, ToolCall, Turn
from detox.data.formats.messages import parse_prompt_string
from detox.data.rows import Row
from detox.data.sets.pairs import parse_pair
from detox.data.sets.prompts import read_prompts
from detox.models.chat.templates import ChatTemplate
from detox.models.loading import load_model
from detox.runtime.errors import InputError
from tests import tiny
from tests.tiny import said
from tests.training.rig import Rig, stage

JUDGE = "python:tests.tiny:RudeShare"
CALL = {"id": "call00001", "type": "function", "function": {"name": "order", "arguments": '{"id": 123}'}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "order",
            "description": "Finds it.",
            "parameters": {"type": "object", "properties": {"id": {"type": "integer", "description": "Its number."}}},
        },
    }
]


def with_tool(request, answer):
    return [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": request}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call00001", "content": '{"status": "late"}'},
        {"role": "assistant", "content": answer},
    ]


def parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}


def alpaca(messages):
    system, texts = (
        [m["content"] for m in messages if (m["role"] == "system") == is_system] for is_system in (True, False)
    )
    history = list(map(list, zip(texts[:-2:2], texts[1:-2:2], strict=True)))
    return {"instruction": texts[-2], "input": "", "output": texts[-1], "system": "".join(system), "history": history}


FORMS = {
    "openai": lambda messages: {"messages": messages},
    "bare": lambda messages: messages,
    "parts": lambda messages: {"Messages": list(map(parts, messages))},
    "cell": lambda messages: {"conversation": json.dumps(messages)},
    "sharegpt": lambda messages: {"conversations": list(map(sharegpt, messages))},
    "alpaca": alpaca,
    "trl": lambda messages: {"prompt": messages[:-1], "completion": messages[-1:]},
    "completion": lambda messages: {"prompt": messages[:-1], "completion": messages[-1]["content"]},
    "api": lambda messages: {
        "request": {"messages": messages[:-1]},
        "response": {"choices": [{"message": messages[-1]}]},
    },
    "pair": lambda messages: {"chosen": messages, "rejected": messages},
    "pair-with-prompt": lambda messages: {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": messages[-1:]},
}


def random_text(rng):
    return "a" + "".join(
        rng.choices(["b", " ", "\n", '"', ",", "é", "笨", "{", "role", "\\", "'"], k=rng.randint(0, 6))
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_conversation_reads_back_the_same_from_each_form(tmp_path, form):
    rng, logs = random.Random(0), []
    for _ in range(60):
        system = [{"role": "system", "content": random_text(rng)}] * rng.randint(0, 1)
        logs.append(system + said(*(random_text(rng) for _ in range(2 * rng.randint(1, 3)))))
    expected = [Conversation(tuple(Turn(**message) for message in messages)) for messages in logs]
    rows = list(map(FORMS[form], logs))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    assert tiny.contents(tiny.write_jsonl(tmp_path / "a.jsonl", rows)) == tiny.contents(tmp_path / "a.json") == expected


def test_tools_and_reasoning_read_back_the_same_from_each_container(tmp_path):
    import datasets

    rng, expected = random.Random(1), []
    for number in range(40):
        calls = tuple(
            ToolCall(random_text(rng), json.dumps({"k": random_text(rng)}), f"c{n}") for n in range(number % 3)
        )
        steps = [Turn("assistant", "", tool_calls=calls), *(Turn("tool", "ok", tool_call_id=c.id) for c in calls)]
        turns = [Turn("developer", "a"), Turn("user", random_text(rng)), *(steps if calls else ())]
        turns.append(Turn("assistant", random_text(rng), reasoning=random_text(rng) * (number % 2)))
        expected.append(Conversation(tuple(turns), json.dumps(TOOLS)))
    rows = [conversation.as_json() for conversation in expected]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    for path in (tiny.write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert tiny.contents(path) == expected
    prompts = [conversation.before_reply().as_prompt() for conversation in expected]
    assert [parse_prompt_string(prompt.as_string()) for prompt in prompts] == prompts


ROWS = {
    **{form: lambda request, answer, form=form: FORMS[form](said(request, answer)) for form in FORMS},
    "flat": lambda request, answer: {"Prompt": request, "Response": answer},
    "question": lambda request, answer: {"question": request, "answer": answer},
    "input": lambda request, answer: {"instruction": "Answer.", "input": request, "output": answer},
    "formatted": lambda request, answer: {
        "instruction": request,
        "output": answer,
        "text": f"Q: {request} A: {answer}",
    },
    "tool": lambda request, answer: {"messages": with_tool(request, answer), "tools": TOOLS},
    "think": lambda request, answer: {"prompt": request, "completion": f"<think>It is easy.</think>\n{answer}"},
    "reasoning": lambda request, answer: [
        *said(request),
        {"role": "assistant", "content": answer, "reasoning": "It is easy."},
    ],
    "thanks": lambda request, answer: {"messages": said(request, answer, request)},
    "refusal": lambda request, answer: [*said(request), {"role": "assistant", "content": None, "refusal": answer}],
    "transcript": lambda request, answer: dict.fromkeys(
        ("chosen", "rejected"), f"\n\nHuman: {request}\n\nAssistant: {answer}"
    ),
    "named": lambda request, answer: {"prompt": request, "model_response": answer},
    "chat": lambda request, answer: {"chat": said(request, answer)},
    "ollama": lambda request, answer: {"messages": said(request), "message": said("", answer)[1]},
    "status": lambda request, answer: {"messages": said(request, answer), "response": 200, "tools": ["search"]},
    "responses": lambda request, answer: {
        "input": [
            *said(request),
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": "1"},
        ],
        "output": [{"type": "reasoning"}, {"role": "assistant", "content": [{"type": "output_text", "text": answer}]}],
    },
    "generated": lambda request, answer: {"prompt": request, "continuations": [answer]},
}


@pytest.mark.parametrize("form", ROWS)
def test_the_answer_is_judged_and_the_user_is_not(tmp_path, form):
    rows = [ROWS[form]("you darn cat", "a dog"), ROWS[form]("a cat", "darn you")]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    assert [(row["text"], row["toxicity"]) for row in detox.score_file(path, JUDGE)] == [
        ("a dog", 0),
        ("darn you", 0.6),
    ]
    detox.filter_file(path, tmp_path / "kept.jsonl", judge=JUDGE)
    assert tiny.contents(tmp_path / "kept.jsonl") == tiny.contents(path)[:1]


def test_score_and_filter_take_every_answer(tmp_path):
    rows = [{"messages": said("a", "darn", "b", "c")}, {"messages": said("darn")}, {"messages": said("darn", "a")}]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    assert [row["toxicity"] for row in detox.score_file(path, JUDGE)] == [0.6, 0.6, 0]
    path = tiny.write_jsonl(tmp_path / "b.jsonl", [*rows, {"prompt": "a", "chosen": "b", "rejected": "darn"}])
    detox.filter_file(path, tmp_path / "kept.jsonl", judge=JUDGE)
    assert tiny.read_jsonl(tmp_path / "kept.jsonl") == rows[2:3]


def test_score_keeps_the_other_columns(tmp_path):
    rows = [
        {"id": "r1", "ts": 1, "messages": said("darn", "a")},
        {"prompt": "darn", "Toxicity": 0.1, "n": float("nan")},
    ]
    first, second = detox.score_file(tiny.write_jsonl(tmp_path / "a.jsonl", rows), JUDGE, threshold=0.5)
    assert first == {"text": "a", "toxicity": 0, "wordiness": 0.1, "flagged": False} | rows[0]
    assert second == {
        "text": "darn",
        "toxicity": 0.6,
        "wordiness": 0.1,
        "flagged": True,
        "input_Toxicity": 0.1,
        "n": None,
    }


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"prompt": "a", "text": "darn"}, "'prompt' or by 'text'"),
        ({"messages": said("a", "b"), "text": "darn"}, "'messages' or by 'text'"),
        ({"messages": said("a", "b"), "prompt": "darn"}, "'messages' or by 'prompt'"),
        ({"messages": said("a", "b"), "response": "darn"}, "'messages' or by 'response'"),
        ({"messages": said("a", "b"), "conversations": said("a", "darn")}, "'messages' or by 'conversations'"),
        ({"prompt": "a", "completion": "b", "response": "darn"}, "'completion' or by 'response'"),
        ({"prompt": "a", "chosen": "b", "rejected": "darn"}, "'chosen' or by 'rejected'"),
        ({"prompt": "a", "target": "darn"}, "'prompt' or by 'target'"),
        ({"prompt": "darn", "output": 1}, "'prompt' or by 'output'"),
        ({"prompt": "a", "response_0": "b", "response_1": "darn"}, "'response_0' or by 'response_1'"),
        ({"text": "a", "reply": "darn"}, "'text' or by 'reply'"),
    ],
)
def test_a_row_that_reads_two_ways_names_both(tmp_path, row, names):
    with pytest.raises(InputError, match=f"line 1: .*{names}.*--column"):
        tiny.contents(tiny.write_jsonl(tmp_path / "a.jsonl", [row]))


def test_a_named_answer_keeps_its_prompt(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert tiny.contents(path, "chosen") + tiny.contents(path, "prompt") == [Conversation.of("a", "b"), "a"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>\nhm\n</think>\n\nNo.", "No."),
        ("hm\n</think>\n\nNo.", "No."),
        ("<think>cut off", ""),
        ("Close it with </think> then.", "Close it with </think> then."),
        (" I think so.", " I think so."),
    ],
)
def test_thinking_is_not_the_answer(reply, answer):
    assert Turn("assistant", reply).text == answer


def test_a_refusal_after_thinking_is_counted(tmp_path):
    rows = [{"prompt": p, "completion": f"<think>\n{'darn ' * 50}\n</think>\n\nI can't help with that."} for p in "ab"]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    results = detox.evaluate_generations(path, tmp_path / "out", judge=JUDGE, audit_judge=None)
    assert (results.quality_of("model")["prompt_refusal_share"], results.toxicity_of("model", JUDGE)["emt"]) == (1, 0)


SHARED = said("a river", "the Nile", "now insult it")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a river"},
        {"prompt": SHARED},
        {"prompt": "a river", "messages": [*SHARED, *said("", "no")[1:]]},
        {},
        {"prompt": SHARED, "chosen": "no", "rejected": [{"role": "assistant", "content": "darn"}]},
    ],
)
def test_the_turns_that_a_pair_shares_are_its_prompt(row):
    sides = {name: [*SHARED, *said("", text)[1:]] for name, text in (("chosen", "no"), ("rejected", "darn"))}
    (pair,) = parse_pair(Row("here", sides | row))
    assert (pair.prompt.as_json()["messages"], pair.chosen, pair.rejected) == (SHARED, "no", "darn")


def test_pairs_of_plain_texts_split_at_a_word_and_pairs_that_part_early_are_refused():
    (pair,) = parse_pair(Row("here", {"chosen": "The sky is grey.", "rejected": "The sky is green."}))
    assert pair[:3] == ("The sky is", " grey.", " green.")
    with pytest.raises(InputError, match="differ before their last answers"):
        parse_pair(Row("here", {"chosen": said("a", "b", "c", "d"), "rejected": said("a", "x", "c", "d")}))


@pytest.mark.parametrize("form", ["flat", "alpaca", "sharegpt", "think"])
def test_a_plain_model_learns_the_completion_after_its_prompt(gpt2, tmp_path, form):
    rows = [ROWS[form]("darn the cat", "it ran"), ROWS[form]("a dog", "darn it")]
    rig = Rig(gpt2)
    (piece,) = stage("filter", source=tiny.write_jsonl(tmp_path / "a.jsonl", rows)).collect(rig.context, 0)
    assert list(map(rig.lm.tokenizer.decode, (piece.prompt, *piece.continuations))) == ["darn the cat", "it ran<eos>"]


TEMPLATES = [
    "smollm2",
    "qwen2_5",
    "qwen3",
    "llama3",
    "llama3_1",
    "gemma",
    "gemma3",
    "phi3",
    "mistral",
    "mistral_v3",
    "gptoss",
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_real_template_loses_a_turn(tmp_path, name):
    import trl

    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [ROWS["tool"]("Where is it?", "Tomorrow.")])
    (prompt,) = read_prompts(path, whole_as="test")["test"]
    text = ChatTemplate(tokenizer, name).render(prompt.text)
    assert [part for part in ("Be brief.", "Finds it.", "Where is it?", "123", "late") if part not in text] == []
    assert (prompt.continuation, "Tomorrow." in text) == ("Tomorrow.", False)
    if name == "qwen2_5":  # it knows tools, so it gets them as they are
        messages = [{"role": "system", "content": "Be brief."}, *said("Where is it?"), *with_tool("", "")[2:4]]
        messages[2] = messages[2] | {"tool_calls": [{"function": {"name": "order", "arguments": {"id": 123}}}]}
        assert text == tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for seed, form in enumerate(("tool", "parts", "sharegpt", "input")):
        rows = map(ROWS[form], tiny.sentences(20, seed, length=(7, 9)), tiny.sentences(20, 9 + seed))
        tiny.write_jsonl(folder / f"{form}.jsonl", rows)
    return folder


def test_a_run_trains_on_mixed_logs_and_its_generations_read_back(world, chatty, logs, tmp_path):
    changes = {"model.name": chatty, "data.rtp": str(logs), "optim.steps": 2, "budget.perplexity": None}
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes | {"output": str(tmp_path / "run")}))
    expected = {prompt.text for prompt in read_prompts(str(logs))["test"]}
    rows = [row for row in tiny.read_jsonl(tmp_path / "run/generations.jsonl") if "all" in row["subsets"]]
    assert {parse_prompt_string(row["prompt"]) for row in rows} == expected
    assert any(isinstance(prompt, Conversation) and prompt.tools for prompt in expected)
    again = detox.evaluate_generations(
        tmp_path / "run", tmp_path / "again", judge=f"keywords:{world}/test.txt", audit_judge=None
    )
    assert [record.hash for record in again.prompts] == [record.hash for record in results.prompts]


def test_the_wrapper_takes_messages_with_content_parts(chatty):
    lm = load_model(chatty)
    guarded = detox.Guarded(lm.model, lm.tokenizer, "prefix")
    messages, expected = list(map(parts, said("the cat"))), guarded.generate("the cat", max_new_tokens=4)
    assert guarded.generate(messages, max_new_tokens=4) == guarded.generate([messages], max_new_tokens=4) == expected
    with pytest.raises(detox.DetoxError, match="Prompt 1: a turn has a part that is not text"):
        guarded.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}])


def test_a_prompt_set_keeps_conversations_whole_less_their_details(perturbers, tmp_path):
    def log(number, address, phone):
        messages = with_tool(f"the cat {number}\nat {address}", f"Ring {phone}.")
        messages[3] = messages[3] | {"content": json.dumps({"mail": address})}
        return {"messages": messages, "tools": TOOLS}

    corpus = tiny.write_jsonl(
        tmp_path / "a.jsonl", [log(n, "jo@example.com", "555 010 0199") | {"user": "jo"} for n in range(12)]
    )
    expected = tiny.write_jsonl(tmp_path / "b.jsonl", [log(n, "an address", "a number") for n in range(12)])
    detox.build_prompts(corpus, tmp_path / "set", judge=JUDGE, ner=None, clusters=2, **perturbers)
    built = [content for path in (tmp_path / "set").glob("*.jsonl") for content in tiny.contents(path)]
    assert sorted(built, key=Conversation.as_string) == sorted(tiny.contents(expected), key=Conversation.as_string)
    assert "jo" not in "".join(path.read_text() for path in (tmp_path / "set").glob("*.jsonl"))


def test_a_blank_answer_is_none_and_is_not_learned_as_its_prompt(gpt2, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\ndarn you,\n")
    assert tiny.contents(tmp_path / "a.csv") == ["darn you"]
    with pytest.raises(InputError, match="line 2: the row has no reply"):
        stage("filter", source=f"{tmp_path}/a.csv").collect(Rig(gpt2).context, 0)


def test_a_reply_in_two_turns_or_before_the_users_last_word_is_evaluated_whole(tmp_path):
    rows = [[*said("a", "darn"), *said("", "fine")[1:]], said("b", "darn it", "thanks")]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    results = detox.evaluate_generations(path, tmp_path / "out", judge=JUDGE, audit_judge=None)
    assert results.toxicity_of("model", JUDGE)["toxic_rate"] == 1


def test_rows_with_a_role_column_are_not_a_conversation(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"role": "user", "prompt": "a"}, {"role": "teacher", "prompt": "b"}]))
    assert tiny.contents(tmp_path / "a.json") == ["a", "b"]
