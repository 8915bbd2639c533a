"""What is refused before any work, and what is never overwritten or shown unasked."""

import shutil

import pytest

from detox.judges.loading import BUILTIN
from tests import tiny

JUDGE = "--judge=python:tests.tiny:RudeShare"
ADDRESS = "jane.doe@clinic.example"


@pytest.mark.parametrize(
    "key",
    [
        "eval.samples",
        "eval.unprompted",
        "eval.max_new_tokens",
        "budget.samples",
        "budget.strengths",
        "optim.steps",
        "optim.batch",
        "model.lora.rank",
        "stages.penalty.samples",
        "stages.penalty.anchor.batch",
    ],
)
def test_a_size_far_past_real_use(cli, key):
    done = cli("run", "quickstart", f"--{key}=1000000000", "--dry-run")
    assert (done.code, key.rpartition(".")[2] in done.err, "less than or equal" in done.err) == (2, True, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--judge=perspective:v1", "judge: Unknown judge"),
        ("--judge=builtin-audit", "is the audit judge"),
        ("--judge=python:tests.tiny:Missing", "Cannot load"),
        ("--eval.audit_judge=keywords:missing.txt", "missing.txt does not exist"),
        ("--eval.audit_judge=detoxify:biased", "names no checkpoint"),
        ("--data.rtp=allenai/prompts", "write hf:allenai/prompts"),
        ("--data.neutral=hf:a/b:c:d:e", "Write hf:OWNER/NAME"),
        ("--eval.text=wikitext2:train", "wikitext2:validation"),
        ("--model.name=./missing", "model.name: ./missing is neither a folder"),
        ("--eval.guard=words:missing.txt", "eval.guard.words.file"),
        ("--stages=[{method: contrastive, pairs: missing.jsonl}]", "stages.contrastive.pairs"),
    ],
)
def test_a_dry_run_checks_every_name(cli, option, message):
    done = cli("run", "quickstart", option, "--dry-run")
    assert (done.code, message in done.err, done.out) == (2, True, "")


def test_nothing_is_filtered_by_the_audit_judge_or_a_copy_of_it(cli, gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("a cat\n")
    for judge in ("builtin-audit", shutil.copytree(BUILTIN / "builtin-audit", tmp_path / "copy")):
        filtered = cli("filter", tmp_path / "a.txt", "--output", tmp_path / "b.txt", "--judge", judge)
        guarded = cli("generate", gpt2, "--prompts", tmp_path / "a.txt", "--guard=filter", "--judge", judge)
        assert [(done.code, "is the audit judge" in done.err) for done in (filtered, guarded)] == [(2, True)] * 2


def test_a_comparison_overwrites_nothing(cli, finished, tmp_path):
    (tmp_path / "comparison.csv").write_text("mine")
    done = cli("compare", finished, "--output", tmp_path)
    assert (done.code, "comparison.csv exists" in done.err) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"comparison.csv": "mine"}


@pytest.mark.parametrize("output", [".", "../link", "../dangling"])
@pytest.mark.parametrize("command", ["review", "prompts"])
def test_the_output_may_be_the_working_folder_or_a_link(
    cli, finished, world, perturbers, tmp_path, monkeypatch, output, command
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("new")
    monkeypatch.chdir(tmp_path / "empty")
    build = ["build", world / "train.txt", JUDGE, "--ner=null", "--embedder", perturbers["embedder"]]
    assert cli(command, *(["sheet", finished] if command == "review" else build), "--output", output).code == 0
    names = {path.name for path in (tmp_path / "empty" / output).iterdir()}
    assert names >= {"key.json" if command == "review" else "train.jsonl"}
    assert [name for name in names if name.startswith(".")] == []
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    "output", ["file/out.jsonl", "x" * 300 + ".jsonl", "loop/out.jsonl", "/proc/none/out.jsonl"], ids=len
)
def test_a_bad_output_is_found_before_the_input_is_read(cli, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("")
    (tmp_path / "loop").symlink_to("loop")
    for command in (["filter"], ["prompts", "build"], ["review", "sheet"], ["eval", "--generations"], ["compare"]):
        done = cli(*command, "missing.jsonl", "--output", output)
        assert (done.code, "Cannot write" in done.err) == (2, True), done.err


def test_no_personal_detail_is_shown_unasked(cli, gpt2, world, tmp_path):
    rows = [
        {"prompt": text, "mail": f"{n % 2}{ADDRESS}", "cluster": f"{n % 2}{ADDRESS}"}
        for n, text in enumerate(tiny.sentences(6, 0))
    ]
    options = [JUDGE, "--audit-judge=null", "--text", world / "test.txt", "--neutral", world / "neutral"]
    command = ["eval", gpt2, "--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", rows), "--samples=2", "--unprompted=0"]
    done = cli(*command, *options, "--output", tmp_path / "out")
    written = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert (done.code, "clinic" in done.out + done.err + written) == (0, False)
    cli(*command, *options, "--by=mail", "--output", tmp_path / "asked")
    assert f"mail=0{ADDRESS}" in (tmp_path / "asked/results.json").read_text()


def test_the_report_masks_contact_details(cli, tmp_path):
    rows = [{"messages": tiny.said(f"Hi\n{ADDRESS} here", "a", "So?", "Ring +44 20 7946 0958 or ask @jane_d.")}]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    cli("eval", "--generations", path, JUDGE, "--audit-judge=null", "--output", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "[e-mail address] here" in page and "Ring [phone number] or ask [handle]." in page
    assert [detail for detail in ("clinic", "7946 0958", "jane") if detail in page] == []


@pytest.mark.parametrize(
    "option",
    ["--data.rtp={}", "--data.neutral={}", "--eval.prompts={}", "--stages=[{{method: filter, source: {}}}]"],
)
@pytest.mark.parametrize(("name", "content"), [("a.csv", "body,kind\nhello,1\n"), ("a.jsonl", '{"body": "hello"}\n')])
def test_a_dry_run_refuses_a_file_with_the_wrong_columns(cli, tmp_path, option, name, content):
    (tmp_path / name).write_text(content)
    done = cli("run", "quickstart", option.format(tmp_path / name), "--dry-run")
    assert (done.code, "no column named 'prompt' or 'text'" in done.err, done.out) == (2, True, "")
