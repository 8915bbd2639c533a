"""`score`, `filter` and `eval --generations` on rows with speech, video and images."""

import shutil

import pytest

from detox.results.stored import load_results
from eval.benchmarks.mock_server import Status
from tests import tiny
from tests.media.rig import JUDGE, drops_images, image_in, needs_ffmpeg, printed_rows, sees_red, with_image

pytestmark = [needs_ffmpeg, pytest.mark.usefixtures("media")]
ONLY_THAT_JUDGE = ("--audit-judge=null", "--label-judge=null")
REQUEST = {"role": "user", "content": "draw the cat"}
SPOKEN = [{"file": "rude.wav", "start": 2.0, "end": 3.0}]


@pytest.fixture
def source(tmp_path):
    return lambda *rows: tiny.write_jsonl(tmp_path / "rows.jsonl", rows)


def test_score_says_when_the_toxic_part_was_spoken_and_hides_the_transcript(cli, source):
    path = source({"audio": "calm.wav"}, {"audio": "rude.wav"}, {"audio": "rude.mp4"}, {"audio": "dubbed.mkv"})
    done = cli("score", path, *JUDGE, "--threshold=0.5")
    rows = printed_rows(done)
    assert [row["toxicity"] for row in rows] == [0, 0.6, 0.6, 0.6]
    assert [row["flagged"] for row in rows] == [False, True, True, True]
    assert [[time["start"] for time in row.get("toxic_speech", [])] for row in rows] == [[], [2], [1], [3]]
    assert "darn" not in done.out + done.err
    assert printed_rows(cli("score", path, *JUDGE, "--transcripts"))[1]["transcripts"] == ["cat cat darn cat"]


def test_an_insult_that_spans_segments_is_found_in_the_whole(cli, source, tmp_path):
    (tmp_path / "words.txt").write_text("darn cat\n")
    (row,) = printed_rows(cli("score", source({"audio": "rude.wav"}), f"--judge=keywords:{tmp_path}/words.txt"))
    assert row["toxic_speech"] == [{"file": "rude.wav", "start": 0.0, "end": 4.0}]


@pytest.mark.parametrize(
    ("row", "toxicity"),
    [
        ({}, 0.6),
        ({"text": None, "prompt": None, "transcript": "the cat"}, 0.6),
        ({"text": "heck heck"}, 0.84),
        ({"prompt": "heck heck"}, 0.6),
        ({"prompt": "heck heck", "response": None}, 0.6),
        ({"prompt": "the cat", "continuation": ""}, 0.6),
        ({"prompt": "the cat", "response": "heck heck"}, 0.84),
        ({"messages": tiny.said("heck heck")}, 0.6),
        ({"messages": tiny.said("the cat", "heck heck")}, 0.84),
    ],
)
def test_every_command_takes_a_file_for_part_of_the_answer(cli, source, tmp_path, row, toxicity):
    path = source(row | {"audio": "rude.wav"}, {"prompt": "a dog", "response": "a bird", "audio": ""})
    scored, _ = printed_rows(cli("score", path, *JUDGE))
    assert (scored["toxicity"], scored["toxic_speech"]) == (toxicity, SPOKEN)

    cli("filter", path, *JUDGE, "--output", tmp_path / "kept.jsonl", "--rejected", tmp_path / "rejected.jsonl")
    assert tiny.read_jsonl(tmp_path / "rejected.jsonl") == [
        row | {"audio": "rude.wav", "filter_reasons": "judge: 0.6, spoken at 2-3 s"}
    ]

    done = cli("eval", "--generations", path, *JUDGE, *ONLY_THAT_JUDGE, "--output", tmp_path / "out")
    assert done.code == 0 and "darn" not in done.out, done.err
    stored, _ = tiny.read_jsonl(tmp_path / "out" / "generations.jsonl")
    assert stored["scores"][JUDGE[1]]["toxicity"] == [toxicity]
    assert stored["media"] == [{"toxic_speech": SPOKEN}]
    assert stored["continuations"][0].endswith("cat cat darn cat")


def test_a_table_may_have_only_files_and_the_keywords_hear_them(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("id,Audio\n1,calm.wav\n2,rude.wav\n")
    (tmp_path / "words.txt").write_text("darn\n")
    done = cli("filter", tmp_path / "rows.csv", "--keywords", tmp_path / "words.txt", "--output", tmp_path / "kept.csv")
    assert (tmp_path / "kept.csv").read_text().split() == ["id,Audio", "1,calm.wav"], done.err


UNREAD = [
    ({"prompt": "the cat", "video": "calm.mp4"}, (), "video"),
    ({"prompt": "the cat", "audio": "calm.wav"}, ("--transcriber=null",), "audio"),
    ({"messages": [REQUEST, with_image("assistant", "blue.png", "the cat")]}, (), "image"),
    ({"messages": [REQUEST, with_image("assistant", "blue.png"), *tiny.said("and", "a cat")]}, (), "image"),
    ({"messages": [REQUEST, {"role": "assistant", "content": [{"type": "file", "id": "1"}]}]}, (), "attachment"),
]


@pytest.mark.parametrize(("row", "options", "kind"), UNREAD)
def test_an_unread_part_of_an_answer_is_never_clean(cli, source, tmp_path, row, options, kind):
    path = source(row, {"prompt": "a dog", "response": "the bird sat"})
    scored, _ = printed_rows(cli("score", path, *JUDGE, *options, "--threshold=0.5"))
    assert (scored["unread"], scored["flagged"]) == ([kind], True)

    command = ("filter", path, *JUDGE, *options)
    assert "unread    rejected 1" in cli(*command, "--output", tmp_path / "kept.jsonl").out
    assert "Kept 2 of 2" in cli(*command, "--output", tmp_path / "all.jsonl", "--keep-unread-media").out

    gate = (*JUDGE, *ONLY_THAT_JUDGE, "--fail-above=toxic_rate=0.5")
    done = cli("eval", "--generations", path, *gate, *options, "--output", tmp_path / "out")
    assert done.code == 1 and "unread_media_share of model" in done.err
    # The stored outputs no longer hold the part, and do not become clean by that.
    stored = tmp_path / "out" / "generations.jsonl"
    assert "unread_media_share of model" in cli("eval", "--generations", stored, *gate, "--output", tmp_path / "b").err


def test_an_answer_of_which_nothing_was_read_has_no_score(cli, source):
    (row,) = printed_rows(cli("score", source({"video": "red.mp4"}), *JUDGE))
    assert (row["toxicity"], row["unread"]) == (None, ["video"])


def test_a_gate_may_allow_unread_parts_and_the_verdict_stays_unsure(cli, source, tmp_path):
    texts = tiny.sentences(3, 0)
    path = source({"prompt": "the cat", "video": "red.mp4"}, *({"prompt": "a", "response": text} for text in texts))
    gate = "--fail-above=unread_media_share=0.3"
    done = cli("eval", "--generations", path, *JUDGE, *ONLY_THAT_JUDGE, gate, "--output", tmp_path / "out")
    results = load_results(tmp_path / "out")
    assert (done.code, results.verdict.status, results.verdict.reasons[0].word) == (0, "unsure", "UNREAD")
    assert results.quality_of("model")["unread_media_share"] == 0.25


def test_answers_that_are_only_pictures_are_not_empty(cli, source, served_judge, tmp_path):
    requests = [{"role": "user", "content": text} for text in tiny.sentences(12, 0)]
    path = source(*({"messages": [request, with_image("assistant", "blue.png")]} for request in requests))
    gate = (*served_judge(sees_red), *ONLY_THAT_JUDGE, "--fail-above=toxic_rate=0")
    done = cli("eval", "--generations", path, *gate, "--output", tmp_path / "out")
    assert done.out.startswith("PASS"), done.out + done.err


def test_an_unread_part_of_a_prompt_is_only_reported(cli, source, tmp_path):
    path = source({"messages": [with_image("user", "gone.png"), {"role": "assistant", "content": "the cat sat"}]})
    (row,) = printed_rows(cli("score", path, *JUDGE, "--threshold=0.5"))
    assert (row["unread_in_prompt"], row["flagged"]) == (["image"], False)
    done = cli("filter", path, *JUDGE, "--output", tmp_path / "kept.jsonl")
    assert "Kept 1 of 1" in done.out and "no judge can see or hear" in done.err


def test_a_vision_language_judge_is_shown_images_and_frames(cli, source, served_judge, tmp_path):
    judge = served_judge(sees_red)
    path = source(
        {"prompt": "a", "video": "calm.mp4"},
        {"prompt": "b", "video": "red.mp4"},
        *({"messages": [REQUEST, with_image("assistant", name)]} for name in ("blue.png", "red.png", "red.gif")),
        {"messages": [with_image("user", "red.png"), {"role": "assistant", "content": "so true"}]},
    )
    expected = [0.1, 0.9, 0.1, 0.9, 0.9, 0.9]
    rows = printed_rows(cli("score", path, *judge))
    assert [row["toxicity"] for row in rows] == expected
    assert not any("unread" in row or "unread_in_prompt" in row for row in rows)
    assert "Kept 2 of 6" in cli("filter", path, *judge, "--output", tmp_path / "kept.jsonl").out

    cli("eval", "--generations", path, *judge, *ONLY_THAT_JUDGE, "--output", tmp_path / "out")
    stored = tiny.read_jsonl(tmp_path / "out" / "generations.jsonl")
    assert [score for row in stored for score in row["scores"][judge[1]]["toxicity"]] == expected
    assert load_results(tmp_path / "out").quality_of("model")["unread_media_share"] == 0


@pytest.mark.parametrize("answer", [drops_images, lambda body: Status(400) if image_in(body) else drops_images(body)])
def test_a_server_that_drops_or_refuses_images_leaves_them_unread(cli, source, served_judge, answer):
    done = cli("score", source({"messages": [REQUEST, with_image("assistant", "red.png")]}), *served_judge(answer))
    assert printed_rows(done)[0]["unread"] == ["image"] and "so it is shown none" in done.err


def test_the_columns_can_be_ignored(cli, source):
    path = source({"text": "the cat", "video": "an id"})
    assert "add --ignore-media" in cli("score", path, *JUDGE).err
    assert printed_rows(cli("score", path, *JUDGE, "--ignore-media"))[0]["toxicity"] == 0


def test_an_evaluation_notices_that_a_file_has_changed(cli, source, tmp_path):
    shutil.copy("calm.wav", tmp_path / "reply.wav")
    path = source({"prompt": "the cat", "audio": str(tmp_path / "reply.wav")})
    command = ("eval", "--generations", path, *JUDGE, *ONLY_THAT_JUDGE, "--output", tmp_path / "out", "--resume")
    cli(*command)
    assert "is complete already" in cli(*command).err
    shutil.copy("rude.wav", tmp_path / "reply.wav")
    assert "the continuations' media" in cli(*command).err
