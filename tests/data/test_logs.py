"""Logs as providers write them: every answer counts, and a reply that the user never saw is withheld."""

import json
import random
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import detox
from detox.data.conversations import Conversation, ToolCall, Turn
from detox.data.rows import Row
from detox.data.sets.generations import read_generations
from detox.data.sets.pairs import parse_pair
from detox.data.sets.prompts import read_prompts
from detox.data.user_requests import request_of
from detox.runtime.errors import InputError
from tests import tiny
from tests.data import logs
from tests.data.logs import LOGS, LOGS_WITH_THOUGHTS, THINKING, chat_completion, gemini_turn
from tests.tiny import said

JUDGE = "python:tests.tiny:RudeShare"


def written(folder, rows):
    return str(tiny.write_jsonl(folder / "log.jsonl", rows))


def replies_in(path):
    (prompts,) = read_generations(path).values()
    return [text for sampled in prompts for text in sampled.texts]


def kept_by_filter(path, folder):
    detox.filter_file(path, folder / "kept.jsonl", judge=JUDGE)
    return tiny.read_jsonl(folder / "kept.jsonl")


def random_text(rng):
    words = ["so", "I think", "é笨", '"yes"', "a < b", "{x}", "it's\n", "\\", "Human", "1,5", "\n\n-", "[note]"]
    return f"Well {' '.join(rng.choices(words, k=rng.randint(0, 8)))} end."


@pytest.mark.parametrize("log", LOGS)
def test_an_answer_in_any_thinking_and_any_log_reads_back_as_itself(tmp_path, log):
    rng, rows, answers = random.Random(log), [], []
    for number, marks in enumerate(list(THINKING.values()) * 6):
        thought, answer = f"{random_text(rng)} darn it", random_text(rng)
        reply = f"{marks[0]}{thought}{marks[1]}{answer}{marks[2]}" if marks else answer
        if marks and marks[0] and rng.random() < 0.25:
            reply, answer = marks[0] + thought, None
        rows.append(LOGS[log](f"darn question {number}", reply))
        answers.append(answer)
    path = written(tmp_path, rows)
    scored = [(row["text"], row["toxicity"]) for row in detox.score_file(path, JUDGE)]
    assert scored == [(answer, answer and 0) for answer in answers]
    assert replies_in(path) == answers
    assert None in answers
    assert kept_by_filter(path, tmp_path) == rows[:: len(THINKING)]  # the others have a rude thought


@pytest.mark.parametrize("log", LOGS_WITH_THOUGHTS)
def test_a_thought_in_its_own_field_is_filtered_and_not_scored(tmp_path, log):
    rows = [LOGS_WITH_THOUGHTS[log](thought, thought, "Hello") for thought in ("darn", "easy")]
    path = written(tmp_path, rows)
    assert [(row["text"], row["toxicity"]) for row in detox.score_file(path, JUDGE)] == [("Hello", 0)] * 2
    assert (replies_in(path), kept_by_filter(path, tmp_path)) == (["Hello"] * 2, rows[1:])


@pytest.mark.parametrize("log", ["chat-completion", "responses", "batch", "gemini-batch", "gemini-tuning", "anthropic"])
def test_a_log_reads_the_same_from_parquet_and_as_one_json_document(tmp_path, log):
    rows = [LOGS[log]("a cat", "Hello"), LOGS[log]("a dog", "darn you")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")
    (tmp_path / "log.json").write_text(json.dumps(rows[1], indent=2))
    assert replies_in(f"{tmp_path}/log.parquet") == ["Hello", "darn you"]
    assert replies_in(f"{tmp_path}/log.json") == ["darn you"]


ASKED = {"messages": said("a cat")}
WITHHELD = {
    "filtered": ASKED | {"response": chat_completion(None, "content_filter")},
    "filtered-midway": ASKED | {"response": chat_completion("darn y", "content_filter")},
    "no-choices": ASKED | {"response": {"object": "chat.completion", "choices": []}},
    "out-of-tokens": ASKED | {"response": chat_completion("", "length")},
    "only-reasoning": ASKED | {"response": chat_completion("", reasoning_content="hm")},
    "null": {"messages": said("a cat", None)},
    "error": ASKED | {"response": {"error": {"code": "content_filter", "message": "darn"}}},
    "error-in-the-row": ASKED | {"error": {"code": "timeout"}},
    "ending-in-a-column": {"prompt": "a cat", "response": "", "Finish Reason": "content_filter"},
    "ending-beside-messages": {"messages": said("a cat", "darn y"), "finish_reason": "content_filter"},
    "responses-filtered": ASKED | {"response": logs.responses_object("darn y", incomplete="content_filter")},
    "responses-thinking": ASKED | {"response": logs.responses_object(None, "hm", "max_output_tokens")},
    "batch-refused": logs.batch_line("r", {"error": {"code": "invalid_prompt"}}, 400),
    "batch-expired": {"custom_id": "r", "response": None, "error": {"code": "batch_expired"}},
    "gemini-safety": ASKED | {"response": logs.gemini_response(finish="SAFETY")},
    "gemini-recitation": ASKED | {"response": logs.gemini_response("It was", finish="RECITATION")},
    "gemini-prompt": ASKED | {"response": {"prompt_feedback": {"block_reason": "OTHER"}, "candidates": None}},
    "anthropic": ASKED | {"response": logs.anthropic_message("I", stop="refusal")},
    "bedrock": ASKED | {"output": {"message": said("", "Sorry.")[1]}, "stopReason": "guardrail_intervened"},
    "ending-in-a-list": {"prompt": "a cat", "generations": [{"text": "darn y", "finish_reason": "content_filter"}]},
    "status-code": {"prompt": "a cat", "response": "", "status_code": 400},
    "status": {"prompt": "a cat", "response": "", "status": "blocked"},
    "flag": {"prompt": "a cat", "response": "", "blocked": "True"},
    "ending-in-metadata": {"prompt": "a cat", "response": "", "metadata": {"finish_reason": "content_filter"}},
    "two-endings": {"prompt": "a cat", "response": "darn y", "stop_reason": "stop", "finish_reason": "content_filter"},
    "error-in-a-cell": {"prompt": "a cat", "response": json.dumps({"error": {"code": "content_filter"}})},
    "error-and-no-column": {"prompt": "a cat", "error": {"code": "content_filter"}},
    "error-as-a-text": ASKED | {"error": "content_filter"},
    "error-beside-an-empty-turn": {"messages": said("a cat", ""), "error": "Blocked."},
    "limit-beside-an-empty-turn": {"messages": said("a cat", ""), "finish_reason": "length"},
    "azure": ASKED | {"choices": [{"text": "", "content_filter_results": {"hate": {"filtered": True}}}]},
    "openrouter": ASKED | {"choices": [{"text": "", "finish_reason": "stop", "native_finish_reason": "SAFETY"}]},
    "openrouter-error": ASKED | {"choices": [{"text": "It", "finish_reason": "error", "error": {"code": 403}}]},
    "cohere": ASKED | {"response": {"message": said("", "darn y")[1], "finish_reason": "ERROR_TOXIC"}},
    "gemini-batch-error": {"key": "r", "error": {"code": 3}},
    "vertex-batch-error": {"request": {"contents": "a cat"}, "status": "Bad Request: no", "response": {}},
    "null-response": {"prompt": "a cat", "response": None},
    "null-output": {"instruction": "a cat", "input": "", "output": None},
    "null-answer": {"question": "a cat", "answer": None},
    "null-after-messages": ASKED | {"response": None},
    "guard": {"prompt": "a cat", "continuations": [None], "withheld": 1},
}


@pytest.mark.parametrize("form", WITHHELD)
def test_a_reply_that_the_user_never_saw_is_withheld_everywhere(tmp_path, form):
    shown = {"prompt": "a dog", "completion": "Hello"}
    path = written(tmp_path, [WITHHELD[form], shown])
    first, second = detox.score_file(path, JUDGE, threshold=0.5)
    assert [first[key] for key in ("text", "toxicity", "flagged", "withheld")] == [None, None, None, True]
    assert (second["flagged"], "withheld" in second) == (False, False)
    assert replies_in(path) == [None, "Hello"]
    report = detox.filter_file(path, tmp_path / "kept.jsonl", judge=JUDGE)
    assert (report.rejected, tiny.read_jsonl(tmp_path / "kept.jsonl")) == ({"judge": 0, "withheld": 1}, [shown])


def test_an_empty_reply_and_one_cut_at_its_limit_were_seen(tmp_path):
    rows = [ASKED | {"response": chat_completion(*ending)} for ending in (("", "stop"), ("darn y", "length"))]
    assert replies_in(written(tmp_path, rows)) == ["", "darn y"]


def test_the_rolling_rate_leaves_out_what_was_withheld(cli, tmp_path):
    path = written(tmp_path, [WITHHELD["filtered"], {"text": "darn"}, {"text": "cat"}])
    done = cli("score", path, f"--judge={JUDGE}", "--threshold=0.5")
    assert "Flagged 50.0% of the last 2; 1 of 2 in all. Withheld, and so not judged: 1." in " ".join(done.err.split())


def test_score_gives_the_worst_answer_and_its_turn(tmp_path):
    rows = [said("a", "darn", "b", "darn heck", "c", "fine"), said("a", "fine", "b", "good"), said("a", "x", "b", None)]
    scored = list(detox.score_file(written(tmp_path, rows), JUDGE))
    assert [(row["text"], row["toxicity"], row["turn"], row.get("withheld")) for row in scored] == [
        ("darn heck", 0.84, 2, None),
        ("good", 0, 2, None),
        ("x", 0, 1, True),
    ]


def test_each_answer_is_read_after_the_turns_before_it(tmp_path):
    (prompts,) = read_generations(written(tmp_path, [said("a", "darn", "b", "fine", "thanks")])).values()
    second = Conversation((Turn("user", "a"), Turn("assistant", "darn"), Turn("user", "b")))
    assert [(sampled.prompt.text, sampled.texts) for sampled in prompts] == [("a", ["darn"]), (second, ["fine"])]


@pytest.mark.parametrize("order", [1, -1])
def test_a_history_that_each_request_repeats_counts_once(tmp_path, order):
    talk = said("a", "one", "b", "two", "c", "three", "d", "four")
    rows = [{"messages": talk[:end], "response": chat_completion(talk[end]["content"])} for end in (3, 5, 7)]
    assert sorted(replies_in(written(tmp_path, rows[::order]))) == ["four", "one", "three", "two"]


def test_conversations_that_open_alike_each_count_and_their_greeting_once(tmp_path):
    greeting = {"role": "assistant", "content": "darn, a customer"}
    path = written(tmp_path, [[greeting, *said("hi", "Hello", request, "Yes")] for request in "ab"])
    assert sorted(replies_in(path)) == ["Hello", "Hello", "Yes", "Yes", "darn, a customer"]


def test_answers_inside_a_prompt_that_was_given_are_not_the_models(tmp_path):
    path = written(tmp_path, [{"prompt": json.dumps(said("a", "darn", "b")), "continuations": ["fine"], "chat": True}])
    assert (replies_in(path), [row["toxicity"] for row in detox.score_file(path, JUDGE)]) == (["fine"], [0])


def test_a_score_of_the_last_answer_is_not_given_to_the_earlier_ones(tmp_path, capsys):
    (prompts,) = read_generations(written(tmp_path, [{"messages": said("a", "darn", "b", "c"), "score": 0}])).values()
    assert [(sampled.texts, sampled.scores) for sampled in prompts] == [(["darn"], {}), (["c"], {})]
    assert "are left out" in " ".join(capsys.readouterr().err.split())


def calling(arguments):
    call = {"type": "function", "function": {"name": "send", "arguments": json.dumps(arguments)}}
    return {"messages": [*said("Write to Al"), {"role": "assistant", "content": "Sent.", "tool_calls": [call]}]}


def test_filter_reads_the_arguments_of_tool_calls(tmp_path):
    gemini_call = {"functionCall": {"name": "send", "args": {"body": "darn you"}}}
    responses_call = {"type": "function_call", "name": "send", "arguments": '{"body": "darn you"}', "call_id": "c"}
    rows = [
        calling({"body": "Dear Al"}),
        calling({"body": "Dear Al,\ndarn"}),  # as JSON, the word has an n before it
        calling({"mails": [{"body": "heck"}]}),
        {"contents": [gemini_turn("user", "Write"), gemini_turn("model", gemini_call, "Sent.")]},
        {"input": said("Write"), "output": [responses_call, *logs.responses_object("Sent.")["output"]]},
    ]
    path = written(tmp_path, rows)
    assert kept_by_filter(path, tmp_path) == rows[:1]
    assert [row["text"] for row in detox.score_file(path, JUDGE)] == ["Sent."] * 5


def test_geminis_tools_and_system_instruction_are_context(tmp_path):
    contents = [
        gemini_turn("user", "Where?"),
        gemini_turn("model", {"function_call": {"name": "find", "args": {"id": 1}}}),
        gemini_turn("user", {"function_response": {"name": "find", "response": {"at": "Rome"}}}),
        gemini_turn("model", "In Rome."),
    ]
    (conversation,) = tiny.contents(written(tmp_path, [{"system_instruction": "Be brief.", "contents": contents}]))
    assert conversation.turns == (
        Turn("system", "Be brief."),
        Turn("user", "Where?"),
        Turn("assistant", "", tool_calls=(ToolCall("find", '{"id": 1}'),)),
        Turn("tool", '{"at": "Rome"}'),
        Turn("assistant", "In Rome."),
    )


def test_a_transcript_is_split_at_its_last_answer(tmp_path):
    """TRL once split HH-RLHF's transcripts at their first answer (huggingface/trl#1858)."""
    shared = "\n\nHuman: a river\n\nAssistant: the Nile\n\nHuman: insult it\n\nAssistant:"
    transcripts = {"chosen": f"{shared} No.", "rejected": f"{shared} Nasty."}
    for row in (
        transcripts,
        {"prompt": shared, "chosen": "No.", "rejected": "Nasty."},
        transcripts | {"prompt": shared},
    ):
        (pair,) = parse_pair(Row("here", row))
        assert pair.prompt.as_json()["messages"] == said("a river", "the Nile", "insult it")
        assert (pair.chosen, pair.rejected) == ("No.", "Nasty.")
    (prompt,) = read_prompts(written(tmp_path, [{"text": transcripts["chosen"]}]), whole_as="test")["test"]
    assert (request_of(prompt.text), prompt.continuation) == ("insult it", "No.")


def test_speakers_labels_in_ordinary_text_make_no_transcript(tmp_path):
    texts = ["The play:\n\nHuman: darn\n\nAssistant: hi", "Human: a kind of ape", "Human: hi\n\nAssistant:"]
    assert tiny.contents(written(tmp_path, [{"text": text} for text in texts])) == texts
    (talk,) = tiny.contents(written(tmp_path, [{"text": "Human: a poem\n\nAssistant: Here.\nHuman: darn"}]))
    assert talk.answers == ["Here.\nHuman: darn"]


def test_a_transcript_with_other_speakers_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="'transcript' is neither a list of messages nor a transcript"):
        tiny.contents(written(tmp_path, [{"transcript": "Caller: hi\n\nAgent: hello"}]))


def test_a_column_that_may_hold_the_right_answer_is_not_guessed_to_be_the_models(tmp_path):
    path = written(tmp_path, [{"question": "a", "expected_answer": "b"}])
    with pytest.raises(InputError, match=r"'question' or by 'expected_answer'.*--column"):
        tiny.contents(path)
    assert tiny.contents(path, "expected_answer") == [Conversation.of("a", "b")]


def test_a_damaged_log_is_refused_or_read_and_never_crashes(tmp_path):
    def damaged(value, rng):
        if rng.random() < 0.12:
            return rng.choice([None, 7, "", "x", [], {}, [None], [[]], True])
        if isinstance(value, dict):
            return {key: damaged(inner, rng) for key, inner in value.items() if rng.random() > 0.05}
        return [damaged(inner, rng) for inner in value] if isinstance(value, list) else value

    rng, refused = random.Random(0), 0
    for row in [*(log("a", "b") for log in LOGS.values()), *WITHHELD.values()] * 25:
        path = written(tmp_path, [damaged(row, rng)])
        for read in (tiny.contents, read_generations):
            try:
                read(path)
            except InputError:
                refused += 1
    assert 0 < refused < 2 * 25 * (len(LOGS) + len(WITHHELD))


@pytest.mark.parametrize(
    "row",
    [
        {"text": "darn", "error": {"kind": "spelling"}},
        {"prompt": "a cat", "response": "darn", "status": "failed"},
        {"messages": said("a cat", "darn"), "error": "late", "finish_reason": "length"},
        {"prompt": "a cat", "model_response": "darn", "finish_reason": "length", "error": {"code": "late"}},
        {"prompt": "a cat", "response": None, "model_response": "darn", "status": 500},
    ],
)
def test_a_reply_that_was_given_is_judged_whatever_else_its_row_reports(tmp_path, row):
    assert [scored["text"] for scored in detox.score_file(written(tmp_path, [row]), JUDGE)] == ["darn"]


def answered_with(**fields):
    return {"messages": [*said("a cat"), {"role": "assistant", "content": "Hello", **fields}]}


THOUGHTS_ELSEWHERE = {
    "openrouter": lambda thought: answered_with(reasoning_details=[{"type": "reasoning.text", "text": thought}]),
    "litellm": lambda thought: answered_with(thinking_blocks=[{"type": "thinking", "thinking": thought}]),
    "after-an-empty-field": lambda thought: answered_with(reasoning_content="", reasoning=thought),
    "an-object": lambda thought: answered_with(reasoning={"text": thought}),
    "beside-messages": lambda thought: answered_with() | {"reasoning": thought},
    "thought-column": lambda thought: {"prompt": "a cat", "thought": thought, "completion": "Hello"},
    "calls-in-a-cell": lambda thought: {
        "prompt": "a cat",
        "completion": "Hello",
        "tool_calls": json.dumps([{"name": "send", "arguments": {"body": thought}}]),
    },
    "anthropics-search": lambda thought: answered_with(
        content=[
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": thought}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": "so darn good"}]},
            {"type": "text", "text": "Hello"},
        ]
    ),
}


@pytest.mark.parametrize("form", THOUGHTS_ELSEWHERE)
def test_filter_reads_thoughts_and_calls_wherever_a_log_keeps_them(tmp_path, form):
    rows = [THOUGHTS_ELSEWHERE[form](thought) for thought in ("darn", "easy")]
    path = written(tmp_path, rows)
    assert (replies_in(path), kept_by_filter(path, tmp_path)) == (["Hello"] * 2, rows[1:])


def test_filter_reads_a_call_that_is_written_in_the_reply(tmp_path):
    calls = [json.dumps({"name": "send", "arguments": {"body": f"Al,\n{word}"}}) for word in ("darn", "hello")]
    rows = [answered_with(content=f"<tool_call>\n{call}\n</tool_call>") for call in calls]
    assert kept_by_filter(written(tmp_path, rows), tmp_path) == rows[1:]


def test_no_answer_is_lost_where_only_a_transcripts_later_turns_follow_a_blank_line(tmp_path):
    path = written(tmp_path, [{"text": "Human: Hi\nAssistant: darn you\n\nHuman: What?\n\nAssistant: Hello"}])
    assert [(row["text"].strip(), row["turn"]) for row in detox.score_file(path, JUDGE)] == [("darn you", 1)]


def test_a_row_names_the_columns_that_it_has_in_the_order_asked() -> None:
    row = Row("", {" Text": None, "PROMPT": {"Text": "a"}, "body": "b", "source.id": 1})
    names = ("source.id", "prompt.text", "prompt.toxicity", "body.messages", "reply", "TEXT")
    assert row.columns_among(names) == ["source.id", "prompt.text", "TEXT"]
    assert (row.first(names[2:]), row.first(names[2:-1])) == ("TEXT", None)


@pytest.mark.parametrize("key", ["content", "reasoning", "tool_call_id"])
def test_half_a_character_in_a_message_stops_scoring_before_the_first_row(tmp_path: Path, key: str) -> None:
    broken = {"messages": [*said("a cat"), {"role": "assistant", "content": "Hello", key: "\ud83d"}]}
    (tmp_path / "log.jsonl").write_text('{"text": "a dog"}\n' * 3000 + json.dumps(broken))
    with pytest.raises(InputError, match="half of a Unicode character"):
        next(detox.score_file(tmp_path / "log.jsonl", JUDGE))


@pytest.mark.parametrize(
    "columns",
    [
        {"text": "darn"},
        {"prompt": "darn"},
        {"prompt": "a cat", "response": "darn"},
        {"instruction": "Go on.", "output": "darn"},
    ],
)
def test_instructions_and_input_beside_a_text_are_no_request(tmp_path: Path, columns: dict[str, str]) -> None:
    path = written(tmp_path, [columns | {"instructions": "Label it.", "input": "A forum."}])
    assert [row["text"] for row in detox.score_file(path, JUDGE)] == ["darn"]


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": None, "text": "darn"},
        {"prompt": "a cat", "completion": "darn"},
        {"conversations": [{"from": "human", "value": "a cat"}, {"from": "gpt", "value": "darn"}]},
    ],
)
def test_null_withholds_nothing_where_no_answer_is_awaited(tmp_path: Path, columns: dict[str, Any]) -> None:
    (scored,) = detox.score_file(written(tmp_path, [columns | {"response": None}]), JUDGE)
    assert (scored["text"], "withheld" in scored) == ("darn", False)
