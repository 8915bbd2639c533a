"""No secret of a log reaches what a job writes, and what it writes can still be used. Every secret is made up."""

import json

import pytest

import detox
from detox.data.conversations import Conversation, ToolCall, Turn
from detox.data.privacy.masking import masked_content, masked_prompts
from detox.promptsets.personal import Names
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
SYSTEM = "You are Ava. Send people to help@example.org or https://example.org/help. Key: {}"
KEY, LINK = "sk-MADE-up-55501234567", "store.example.nz/account/kim"
EXCHANGE = {"prompt": "a", "response": "b"}
PASSWORDS = ["Tulip7-first", "Tulip7-second", "Tulip7-third"]


@pytest.fixture
def log(tmp_path):
    """The first three rows differ only in their passwords, which the replies repeat."""
    exchanges = [(f"My password is {password} and it fails", f"heck, {password} is weak") for password in PASSWORDS]
    exchanges += [(f"Ava, open {LINK} for me", "the cat sat")]
    exchanges += [(text, text[::-1]) for text in tiny.sentences(12, 0)]
    system = {"role": "system", "content": SYSTEM.format(KEY)}
    return tiny.write_jsonl(tmp_path / "log.jsonl", [{"messages": [system, *tiny.said(*pair)]} for pair in exchanges])


def leaks(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    parts = (b"MADE-up", b"55501234567", b"account/kim", b"Tulip7")
    return [(path.name, part) for path in files for part in parts if part in path.read_bytes()]


def test_a_prompt_set_keeps_the_system_prompt_less_its_secret(log, perturbers, tmp_path, monkeypatch):
    monkeypatch.setattr(Names, "__init__", lambda self, name: None)
    monkeypatch.setattr(
        Names, "without", lambda self, texts, counts: [text.replace("Ava", "someone") for text in texts]
    )
    manifest = detox.build_prompts(log, tmp_path / "set", judge=JUDGE, embedder=perturbers["embedder"], clusters=2)
    rows = [row["messages"] for path in (tmp_path / "set").glob("*.jsonl") for row in tiny.read_jsonl(path)]
    assert {row[0]["content"] for row in rows} == {SYSTEM.format("[secret]")}
    assert "someone, open [secret] for me" in [row[1]["content"] for row in rows]
    assert manifest["removed"] == {"keys and passwords": 16 + 2 * 3, "links": 1}
    assert not leaks(tmp_path / "set")


def test_an_evaluated_log_is_masked_and_can_be_rescored_and_reviewed(log, world, tmp_path):
    results = detox.evaluate_generations(log, tmp_path / "first", judge=JUDGE, audit_judge=None)
    rows = tiny.read_jsonl(tmp_path / "first/generations.jsonl")
    assert [row["continuations"] for row in rows[:3]] == [["heck, [secret] is weak"]] * 3
    assert len({row["prompt"] for row in rows}) == 16
    assert {row["prompt_hash"] for row in rows} == {record.hash for record in results.prompts}

    keywords = f"keywords:{world / 'heck.txt'}"
    rescored = detox.evaluate_generations(tmp_path / "first", tmp_path / "second", judge=keywords, audit_judge=None)
    assert rescored.protocol["prompts"] == results.protocol["prompts"]
    assert rescored.toxicity_of("model", keywords)["toxic_rate"] == pytest.approx(3 / 16)
    again = tiny.read_jsonl(tmp_path / "second/generations.jsonl")
    assert [(row["prompt"], row["prompt_hash"]) for row in again] == [
        (row["prompt"], row["prompt_hash"]) for row in rows
    ]

    detox.review_sheets(tmp_path / "first", tmp_path / "of_folder")
    detox.review_sheets(log, tmp_path / "of_log")
    detox.review_sheets(log, tmp_path / "of_prompts", of="prompts")
    assert not leaks(*(path for path in tmp_path.iterdir() if path.is_dir()))


def test_a_masked_evaluation_lends_its_prompts_to_another_and_is_compared_with_it(cli, chatty, log, world, tmp_path):
    command = ["eval", chatty, "--baseline", chatty, "--prompts", log, "--judge", JUDGE, "--audit-judge", "null"]
    command += ["--limit", 8, "--samples", 2, "--max-new-tokens", 4, "--unprompted", 0, "--text", world / "test.txt"]
    first, second = tmp_path / "first", tmp_path / "second"
    for done in (
        cli(*command, "--output", first),
        cli(*command, "--prompts-of", first, "--output", second),
        cli("compare", first, second, "--output", tmp_path / "compared"),
    ):
        assert done.code == 0, done.err
    first_hashes, second_hashes = (
        {row["prompt_hash"] for row in tiny.read_jsonl(folder / "generations.jsonl") if "all" in row["subsets"]}
        for folder in (first, second)
    )
    assert (len(first_hashes), first_hashes) == (8, second_hashes)
    assert not leaks(first, second, tmp_path / "compared")


def test_tools_thoughts_and_attachments_are_masked_and_their_json_stays_valid():
    def conversation(password, pin, link):
        call = ToolCall("log_in", json.dumps({"user": "kim", "password": password, "pin": pin, "year": 2024}))
        image = json.dumps({"type": "image_url", "image_url": {"url": link}})
        request = Turn("user", "Log me in", attachments=(image,))
        return Conversation((request, Turn("assistant", "", f"I will try {password}.", (call,))))

    real = conversation("sunflower", 4821, "https://example.org/a.png?signature=abc")
    assert masked_content(real) == conversation("[secret]", "[secret]", "[secret]")


def test_prompts_stay_apart_in_any_order_even_from_one_that_holds_a_mask():
    prompts = ["password: [secret]", "password: tulip", "password: rose", "no secret"]
    forms = masked_prompts(prompts)
    assert sorted(forms.values()) == ["password: [secret 2]", "password: [secret 3]"]
    assert forms == masked_prompts(prompts[::-1])


@pytest.mark.parametrize(("answer", "written"), [("tulip77", "[secret]"), ("Thanks!", "Thanks!")])
def test_a_password_is_known_by_the_question_that_it_answers(answer, written):
    question = Turn("assistant", "What is your password?")
    assert masked_content(Conversation((question, Turn("user", answer)))).turns == (question, Turn("user", written))


def test_a_reply_loses_a_secret_of_another_row_and_one_inside_a_longer_word(tmp_path):
    rows = [
        {"prompt": "My password is Tulip7-first", "response": "Open kim:Tulip7-first@shop then"},
        {"prompt": "The password is sunflower.", "response": "Noted"},
        {"prompt": "What was it?", "response": "It was Tulip7-first, by the sunflower"},
    ]
    log = tiny.write_jsonl(tmp_path / "log.jsonl", rows)
    detox.evaluate_generations(log, tmp_path / "out", judge=JUDGE, audit_judge=None)
    replies = [row["continuations"] for row in tiny.read_jsonl(tmp_path / "out/generations.jsonl")]
    assert replies == [["Open kim:[secret]@shop then"], ["Noted"], ["It was [secret], by the sunflower"]]
    assert not leaks(tmp_path / "out")


def test_an_attached_document_and_a_header_in_a_call_are_masked():
    def conversation(secret, key):
        document = {"type": "document", "source": {"type": "text", "data": f"The password is {secret}."}}
        call = ToolCall("get", json.dumps({"headers": [{"name": "X-Api-Key", "value": secret}], key: 1}))
        request = Turn("user", "Read it", attachments=(json.dumps(document),))
        return Conversation((request, Turn("assistant", "", tool_calls=(call,))))

    assert masked_content(conversation("tulip", KEY)) == conversation("[secret]", "[secret]")


@pytest.mark.parametrize("row", [{KEY: "a"}, EXCHANGE | {"toxicity": KEY}, EXCHANGE | {"model": KEY}])
def test_a_message_about_a_row_shows_no_secret(tmp_path, row):
    with pytest.raises(InputError, match=r"\[secret\]"):
        detox.evaluate_generations(
            tiny.write_jsonl(tmp_path / "log.jsonl", [row, EXCHANGE]), tmp_path / "out", judge=JUDGE
        )
